"""The metrics of a validation that generates."""

from rljob_trainer.metrics.stats import Mean, Stats
from rljob_trainer.types import Trajectory


def row_stats(trajectories: list[Trajectory], *, verifiable: bool) -> Stats:
    """Of one row's episodes. One whose score failed still counts in `accuracy` if the deciding terms worked."""
    scores = [trajectory.score for trajectory in trajectories]
    verdicts = [score.correct for score in scores if score.correct is not None]
    judged = {"accuracy": Mean.of(verdicts), "pass_at_k": Mean.of([any(verdicts)] if verdicts else [])}
    return Stats(judged if verifiable else {}) | {
        "reward": Mean.of(score.reward for score in scores if score.reward is not None),
        "mean_tokens": Mean.of(trajectory.sampled_tokens for trajectory in trajectories),
        "truncation_rate": Mean.of(trajectory.truncated for trajectory in trajectories),
        "error_rate": Mean.of(score.error is not None for score in scores),
    }

"""A validation that generates: its metrics, and the answers that it keeps."""

from rljob_api.base import Json
from rljob_api.redact import redact
from rljob_api.rewards import TERM_METRIC
from rljob_trainer.metrics.stats import Mean, Stats
from rljob_trainer.rendering.renderer import Renderer
from rljob_trainer.types import Prompt, Trajectory


def row_stats(trajectories: list[Trajectory], *, verifiable: bool) -> Stats:
    """Of one row's episodes. One whose score failed still counts in `accuracy` if the deciding terms worked."""
    scores = [trajectory.score for trajectory in trajectories]
    verdicts = [score.correct for score in scores if score.correct is not None]
    judged = {"accuracy": Mean.of(verdicts), "pass_at_k": Mean.of([any(verdicts)] if verdicts else [])}
    by_term = {
        TERM_METRIC + name: Mean.of(value for score in scores if (value := score.terms.get(name)) is not None)
        for name in dict.fromkeys(name for score in scores for name in score.terms)
    }
    return Stats(judged if verifiable else {}) | {
        "reward": Mean.of(score.reward for score in scores if score.reward is not None),
        **by_term,
        "mean_tokens": Mean.of(trajectory.sampled_tokens for trajectory in trajectories),
        "truncation_rate": Mean.of(trajectory.truncated for trajectory in trajectories),
        "error_rate": Mean.of(score.error is not None for score in scores),
    }


def answer_line(prompt: Prompt, index: int, trajectory: Trajectory, renderer: Renderer) -> Json:
    """For validations/step-N.jsonl. `index` is the row's place in its set, and so the same at every step."""
    row = prompt.row
    score = trajectory.score
    if trajectory.transcript:
        said = trajectory.transcript.to_line()
    else:
        said = {"prompt": row.prompt_text, "completion": renderer.decode(trajectory.turns[-1].completion.ids)}
    line = {
        "dataset": prompt.dataset,
        "index": index,
        "row": row.where,
        **said,
        "answer": row.answer or row.gold,
        "reward": score.reward,
        "rewards": dict(score.terms),
        "correct": score.correct,
        "truncated": trajectory.truncated,
    }
    return line | ({"error": redact(str(score.error))} if score.error else {})

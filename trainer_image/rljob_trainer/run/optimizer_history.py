"""Records which optimizer settings have trained which steps, since the settings may be edited between attempts."""

from rljob_api.base import Json
from rljob_api.training import Optimizer

EARLIER_OPTIMIZERS = "earlierOptimizers"  # job.json has this key only if the optimizer's settings were edited.


def optimizers_up_to(job: Json, step: int) -> list[Json]:
    """Returns the settings that trained a run's steps up to `step`, in order. `job` is the run's job.json.

    Each entry has `optimizer`, and `untilStep`, which is the last step that those settings trained.
    """
    history: list[Json] = []
    for entry in job.get(EARLIER_OPTIMIZERS, []):
        if entry["untilStep"] >= step:
            return [*history, entry | {"untilStep": step}]
        history.append(entry)
    return [*history, {"untilStep": step, "optimizer": job["spec"].get("optimizer", {})}]


def earlier_optimizers(job: Json, step: int, optimizer: Optimizer) -> list[Json]:
    """Returns the earlier settings to record when a run goes on from `step` with `optimizer`."""
    *history, last = optimizers_up_to(job, step)
    return history if not step or Optimizer.model_validate(last["optimizer"]) == optimizer else [*history, last]

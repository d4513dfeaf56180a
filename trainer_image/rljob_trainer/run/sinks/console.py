"""Shows progress on stderr, as a bar on a terminal and otherwise as one line for each step."""

import logging
from contextlib import ExitStack

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from rljob_api.confidence import ROWS, SKEW, STDERR, UNMEASURED
from rljob_trainer.base.types import StepRecord

log = logging.getLogger(__name__)
_COUNTS = (ROWS, UNMEASURED, "generated_tokens")


class Console:
    """Shows each step's progress to people who watch the log."""

    def __init__(self, name: str, step: int, max_steps: int) -> None:
        self._exits = ExitStack()
        self._bar = self._exits.enter_context(tqdm(desc=name, initial=step, total=max_steps, unit="step", disable=None))
        if not self._bar.disable:
            self._exits.enter_context(logging_redirect_tqdm())

    def emit(self, record: StepRecord) -> None:
        values = record.train.summary() | record.rollout.summary()
        brief = ", ".join(
            f"{k} {values[k]:.4g}"
            for k in ("reward_mean", "teacher_kl", "accuracy", "token_accuracy", "loss", "grad_norm")
            if k in values
        )
        if not self._bar.disable:
            self._bar.set_postfix_str(brief, refresh=False)
            self._bar.update(record.step - self._bar.n)
        elif brief:
            log.info("step %d: %s (%.1f s)", record.step, brief, record.timing["total"])
        for name, metrics in record.validation.items():
            log.info("step %d, %s: %s", record.step, name, in_a_line(metrics))

    def close(self) -> None:
        self._exits.close()


def in_a_line(metrics: dict[str, float]) -> str:
    shown = (name for name in metrics if name not in _COUNTS and not name.endswith((STDERR, SKEW)))
    line = ", ".join(f"{name} {metrics[name]:.4g}" for name in shown)
    if UNMEASURED not in metrics:
        return line
    return f"{line} (ended early, after {metrics[ROWS]:.0f} of {metrics[ROWS] + metrics[UNMEASURED]:.0f} rows)"

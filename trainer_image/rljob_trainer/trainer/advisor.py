"""Tells the user where a job is heading: what is going wrong, and how far away the threshold is."""

import json
import logging
import math
from collections.abc import Callable
from pathlib import Path

from rljob_api.spending import SECONDS_AN_HOUR
from rljob_api.status import Forecast
from rljob_trainer.base.types import StepRecord
from rljob_trainer.run.diagnosis import Diagnosis
from rljob_trainer.run.events import FORECAST
from rljob_trainer.run.forecast import Outlook, outlook_of
from rljob_trainer.run.sinks.sink import to_line
from rljob_trainer.run.state import RunState

log = logging.getLogger(__name__)
UNLIKELY = 0.1  # The job warns once its chance of reaching the threshold in time is below this.
POSSIBLE = 0.3  # The warning stays until that chance is above this.
# Many jobs start slowly. So until a job has used this share of its limit, it warns only if it also has a forecast.
EARLY = 0.25


class Advisor:
    """Implements a Sink that puts the diagnosis and the forecast into the run's state. It never ends a job."""

    def __init__(self, run_state: RunState, earlier_metrics: Path, seconds_left: Callable[[], float]) -> None:
        """`earlier_metrics` must end before the step that the job resumes. `seconds_left` is what the budget buys."""
        self._run_state = run_state
        self._seconds_left = seconds_left
        self._diagnosis = Diagnosis(run_state.spec) if run_state.spec.grpo else None
        self._outlook: Outlook | None = None
        self._outlook_of: object = None  # The outlook is for these validations and settings.
        self._short_of: str | None = None  # The warning about a shortfall names this limit.
        if self._diagnosis and earlier_metrics.exists():
            with earlier_metrics.open(encoding="utf-8") as lines:
                for line in lines:
                    self._diagnosis.add(json.loads(line))

    def emit(self, record: StepRecord) -> None:
        state = self._run_state
        if self._diagnosis:
            self._diagnosis.add(to_line(record))
            state.findings = self._diagnosis.findings
        if (basis := (max(state.validations, default=None), state.spec.stop, state.spec.max_steps)) != self._outlook_of:
            self._outlook_of = basis
            self._outlook = outlook_of(state.spec, state.validations)
        step_seconds = state.activity.seconds / state.activity.steps if state.activity.steps else None
        state.forecast = self._forecast(record.step, step_seconds)
        for finding in state.findings:
            if state.events.warn(record.step, finding):  # A finding that comes and goes is logged once.
                log.warning(finding)
        shortfall = self._shortfall(record.step, step_seconds)
        if shortfall and shortfall != state.shortfall:
            log.warning(shortfall)
            state.events.warn(record.step, shortfall, FORECAST)
        elif state.shortfall and not shortfall and record.step < state.spec.max_steps:
            log.info("At step %d: %s may be enough after all.", record.step, self._short_of)
        state.shortfall = shortfall

    def close(self) -> None:
        pass

    def _forecast(self, step: int, step_seconds: float | None) -> Forecast | None:
        if not (steps := self._outlook and self._outlook.step_range()):
            return None
        low, high = (max(each - step, 0) for each in steps)
        gpus = self._run_state.spec.gpus
        hours = [
            None if step_seconds is None else round(n * step_seconds * gpus / SECONDS_AN_HOUR, 3) for n in (low, high)
        ]
        return Forecast(steps_low=low, steps_high=high, gpu_hours_low=hours[0], gpu_hours_high=hours[1])

    def _shortfall(self, step: int, step_seconds: float | None) -> str | None:
        """Returns a warning if the budget or maxSteps is unlikely to be enough. Its text stays while it holds."""
        state = self._run_state
        spec = state.spec
        affordable = step + self._seconds_left() / step_seconds if step_seconds else math.inf
        limit = f"maxSteps ({spec.max_steps})" if spec.max_steps <= affordable else "budget.gpuHours"
        last = min(spec.max_steps, affordable)
        outlook = self._outlook
        if not outlook or not spec.stop or step >= spec.max_steps:
            return None
        # The job's last step is validated too, so it has at least the chance of the next regular validation.
        chance = outlook.chance_by(max(last, outlook.steps[0]))
        if state.shortfall and limit == self._short_of:
            return state.shortfall if chance < POSSIBLE else None
        needed = outlook.step_range()
        if chance >= UNLIKELY or (not needed and step < EARLY * last):
            return None
        self._short_of = limit
        advice = (
            f"It is likely to pass between step {needed[0]} and step {needed[1]}, so raise that limit."
            if needed
            else ("Its scores so far do not show when it would pass. Raise that limit, or try other settings.")
        )
        return (
            f"At step {step}: {limit} is unlikely to be enough. It ends the job at about step {last:.0f}, and the"
            f" chance of reaching {spec.stop.threshold:g} by then is {chance:.0%}. {advice}"
        )

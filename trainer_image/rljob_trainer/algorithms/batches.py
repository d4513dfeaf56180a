"""The ranks' end of data that is trained on as it is."""

from collections.abc import Iterator

from rljob_trainer.algorithms.base import Data
from rljob_trainer.model.learner import Learner
from rljob_trainer.rollout.offline import OfflineSource, ToExamples
from rljob_trainer.runtime.context import Context
from rljob_trainer.types import Shard

VALIDATION_ROWS_AT_ONCE = 1024


class Batches:
    """Every rank makes every call, and gets its own shard."""

    def __init__(
        self, context: Context, data: Data, learner: Learner, to_examples: ToExamples, rows_per_step: int
    ) -> None:
        self.validation_rows = {name: summary.rows for name, summary in data.summary.validation.items()}
        self._orchestrator = context.orchestrator
        self._learner = learner
        self._source = context.orchestrator.create(OfflineSource, data.sets, to_examples, rows_per_step)

    def of_step(self, step: int) -> Shard:
        batch = self._orchestrator.submit(self._source, OfflineSource.batch, step, self._learner.packer)
        return self._orchestrator.scatter(batch)

    def of_validation(self, name: str) -> Iterator[Shard]:
        rows = range(self.validation_rows[name])
        for start in rows[::VALIDATION_ROWS_AT_ONCE]:
            part = rows[start : start + VALIDATION_ROWS_AT_ONCE]
            batch = self._orchestrator.submit(
                self._source, OfflineSource.validation_batch, name, part, self._learner.packer
            )
            yield self._orchestrator.scatter(batch)

    def steps_with_new_rows(self, max_steps: int) -> int:
        return self._orchestrator.call(self._source, OfflineSource.steps_with_new_rows, max_steps)

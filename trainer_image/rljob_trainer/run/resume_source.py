"""Implements resumeFrom, which starts a run folder from the checkpoints of another run."""

import shutil
from pathlib import Path

from rljob_api import InputError, Spec
from rljob_api.stop_rule import goal_of
from rljob_trainer.base.disk import checkpoint_name, link_or_copy, read_json, saved_steps, sync
from rljob_trainer.data.datasets import DataSummary
from rljob_trainer.run import answers
from rljob_trainer.run.folder import IDENTITY, Inherited, other_data, other_settings
from rljob_trainer.run.look_log import LOOKS
from rljob_trainer.run.migrations import checksums_in, warnings_of_other_tokens
from rljob_trainer.run.optimizer_history import earlier_optimizers
from rljob_trainer.run.retention import best_first
from rljob_trainer.run.saved_state import SavedState
from rljob_trainer.storage.store import Store

_JOURNALS = ("metrics.jsonl", "samples.jsonl", LOOKS)


class ResumeSource:
    """Reads, but never changes, the run that a job resumes from. It must have the job's model, data and algorithm."""

    def __init__(self, source: Store, path: Path, spec: Spec) -> None:
        """`path` is the run folder of `source`, or one of its checkpoints. The run's history must have been pulled."""
        self._source = source
        self._run = source.path
        names_step = self._run != path
        self._goal = goal_of(spec)
        self._optimizer = spec.optimizer
        self.warnings: list[str] = []
        if not path.is_dir():
            raise InputError(f"resumeFrom: there is no folder {path}.")
        if not (self._run / "job.json").exists():
            raise InputError(f"resumeFrom: {path} is neither a run folder nor a checkpoint in one.")
        self._job = read_json(self._run / "job.json")
        self._refuse(other_settings(self._job, spec, IDENTITY))
        self._steps = saved_steps(self._run)
        if names_step:
            self._steps = [step for step in self._steps if step <= int(path.name.removeprefix("step-"))]
        if not self._steps:
            raise InputError(f"resumeFrom: {path} has no checkpoint.")

    def check_data(self, data: DataSummary) -> Inherited:
        """Returns what job.json takes over, or raises InputError if the source run was trained on other data."""
        self._refuse(other_data(self._job, data))
        self.warnings += warnings_of_other_tokens(self._job, data.checksums("train"))
        return Inherited(checksums_in(self._job), earlier_optimizers(self._job, self._steps[-1], self._optimizer))

    def copy_into(self, store: Store) -> None:
        """Copies the .jsonl logs, looks.json, the answers, and the newest and the best checkpoint into `store`.

        The checkpoints appear together, and after everything else.
        """
        run = store.path
        newest = self._steps[-1]
        validations = SavedState.read(self._run / checkpoint_name(newest)).validations
        for name in _JOURNALS:
            if (self._run / name).exists():
                sync(Path(shutil.copyfile(self._run / name, run / name)))
        (run / answers.FOLDER).mkdir(exist_ok=True)
        for name in (answers.answers_name(step) for step in answers.answered_steps(self._run) if step <= newest):
            (run / name).unlink(missing_ok=True)
            link_or_copy(str(self._run / name), str(run / name))
        names = map(checkpoint_name, {newest, *best_first(self._goal, self._steps, validations)[:1]})
        store.commit_copies({run / name: self._source.files(self._run / name) for name in names})

    def _refuse(self, changed: list[str]) -> None:
        if changed:
            raise InputError(
                f"resumeFrom: the run in {self._run} has other settings ({', '.join(changed)}). To change those, start"
                " from its model, with model.name."
            )

"""Fingerprints the data and the code that validations are measured with.

Scores from before and after a change of a fingerprint are never compared.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from rljob_api import Spec
from rljob_api.stop_rule import goal_of
from rljob_trainer.data.datasets import DataSummary, checksums_of
from rljob_trainer.run.migrations import assumed_fingerprints
from rljob_trainer.run.retention import best_first
from rljob_trainer.run.saved_state import Change, SavedState


@dataclass(frozen=True)
class Fingerprint:
    """Identifies a validation set's rows, a piece of the user's code, or the choice of rewards that decide accuracy."""

    fingerprint: int | str
    # `datasets` names the validation sets whose scores depend on what the fingerprint identifies.
    datasets: Sequence[str]


Fingerprints = dict[str, Fingerprint]  # Each key says in words what its fingerprint identifies.


def fingerprints_of(
    spec: Spec, data: DataSummary, code: Mapping[str, str], environment_code: Mapping[str, str]
) -> Fingerprints:
    """Returns a job's current fingerprints. `code` has a digest for each reward that runs the user's code."""
    parts = {
        what: Fingerprint(checksum, [set_spec.name])
        for set_spec, summary in data.sets
        if set_spec.split == "validation"
        for what, checksum in checksums_of(set_spec, summary).items()
    }
    for name, digest in code.items():
        datasets = [dataset for dataset in spec.validation_names if name in spec.terms_for(dataset)]
        parts[f'the code of reward "{name}"'] = Fingerprint(digest, datasets)
    for name, digest in environment_code.items():
        datasets = [dataset for dataset in spec.validation_names if spec.environment_name(dataset) == name]
        parts["the code of the environment" + ("" if spec.environment else f' "{name}"')] = Fingerprint(
            digest, datasets
        )
    return parts | {_deciding(name): Fingerprint(_verdict_rule(spec, name), [name]) for name in spec.validation_names}


def without_outdated_scores(
    state: SavedState, fingerprints: Fingerprints, spec: Spec, saved: Collection[int], checksums: Mapping[str, int]
) -> SavedState:
    """Returns a checkpoint's state without the scores that a change has outdated. `checksums` are from job.json."""
    before = state.fingerprints or assumed_fingerprints(spec, checksums, map(_deciding, spec.validation_names))
    now = {what: part.fingerprint for what, part in fingerprints.items()}
    changed = [what for what in now if before.get(what, now[what]) != now[what]]
    if not changed:
        return state
    outdated = {name for what in changed for name in fingerprints[what].datasets}
    validations = {
        step: still_valid
        for step, by_set in state.validations.items()
        if (still_valid := {name: metrics for name, metrics in by_set.items() if name not in outdated})
    }
    best = best_first(goal_of(spec), saved, state.validations) if spec.watched_set in outdated else []
    change = Change(state.record.step, changed, next(iter(best), None))
    record = replace(state.record, validation={}, changed=[*state.record.changed, *changed])
    return replace(state, record=record, validations=validations, changes=[*state.changes, change])


def _verdict_rule(spec: Spec, dataset: str) -> str:
    """Names the reward terms that decide a set's accuracy. A pattern that must not match is named "not NAME"."""
    penalties = {name for name, term in spec.terms_for(dataset).items() if term.is_penalty_pattern}
    return ", ".join(f"not {name}" if name in penalties else name for name in spec.deciding(dataset))


def _deciding(dataset: str) -> str:
    return f"the rewards that decide accuracy on {dataset}"

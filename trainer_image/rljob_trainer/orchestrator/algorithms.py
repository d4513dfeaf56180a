"""Says how each algorithm turns rows into tokens, and how an offline algorithm such as SFT turns them into examples."""

import sys
from dataclasses import dataclass
from pathlib import Path

from rljob_api import Spec
from rljob_trainer.data.dataset_spec import DatasetSpec, dataset_specs
from rljob_trainer.data.encoders import Encoder, EpisodeEncoder, PairEncoder, PromptEncoder
from rljob_trainer.data.harbor import task_folders
from rljob_trainer.data.masked_encoders import ConversationEncoder, MaskedPairEncoder
from rljob_trainer.orchestrator.offline import ToExamples, masked_pair, masked_sequences, scored_pair


@dataclass(frozen=True)
class OfflineBatching:
    """Describes the batches of an offline algorithm, which trains on fixed data and not on rollouts."""

    to_examples: ToExamples
    rows_per_step: int


def encoders_of(spec: Spec) -> list[tuple[DatasetSpec, Encoder]]:
    """Returns each of the job's data sets, with the encoder that tokenizes its rows."""
    return [(set_spec, _encoder(spec, set_spec)) for set_spec in dataset_specs(spec.data, trains=spec.max_steps > 0)]


def offline_batching(spec: Spec) -> OfflineBatching:
    if spec.sft:
        return OfflineBatching(masked_sequences, spec.sft.samples_per_step)
    if spec.dpo:
        return OfflineBatching(masked_pair, spec.dpo.pairs_per_step)
    assert spec.reward_model, "GRPO trains on rollouts"
    return OfflineBatching(scored_pair, spec.reward_model.pairs_per_step)


def _encoder(spec: Spec, set_spec: DatasetSpec) -> Encoder:
    if spec.sft:
        is_answered = spec.generates and set_spec.is_held_out
        prompts = PromptEncoder.of(spec, set_spec, spec.sft.max_new_tokens) if is_answered else None
        return ConversationEncoder(set_spec.data, spec.sft.max_tokens, prompts)
    if spec.dpo:
        return MaskedPairEncoder(set_spec.data, spec.dpo.max_tokens)
    if spec.reward_model:
        return PairEncoder(set_spec.data, spec.reward_model.max_tokens)
    assert spec.grpo
    prompts = PromptEncoder.of(spec, set_spec, spec.grpo.max_new_tokens)
    if environment := spec.environment_for(set_spec.name):
        most_tokens = spec.episode_tokens(sys.maxsize, environment)
        tasks = tuple(task_folders(Path(environment.harbor))) if environment.harbor else None
        return EpisodeEncoder(set_spec.data, most_tokens, prompts.needs_answer, prompts.test_columns, tasks)
    return prompts

"""Sizing a job to its GPUs: the micro-batch, recomputation, sharding, and the share of an engine on the same GPU."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rljob_api import Spec
from rljob_api.resources import trainer_needs
from rljob_api.status import MemoryPlan
from rljob_trainer.model.memory import FLOAT, Footprint
from rljob_trainer.model.size import ModelSize
from rljob_trainer.model.weights import BUCKET_BYTES

GIB = 2**30
USABLE = 0.93  # of a GPU: the rest is the allocator's slack
CONTEXT_BYTES = GIB  # CUDA's and NCCL's own memory, in one process
VLLM_BYTES = 2 * GIB  # a worker's context, graphs and activations, which stay while it sleeps
REWARD_WORKER_BYTES = 2 * GIB  # a reward model's process: its context and one layer's activations
CPU_TOKENS = 512  # a CPU gains nothing from more
EFFICIENT_TOKENS = 2048  # below this, a pass's fixed costs outweigh those of recomputation
MOST_TOKENS = 2**17
TOKEN_STEP = 1024


@dataclass(frozen=True)
class Hardware:
    """What a job's ranks run on."""

    memory_bytes: int  # of one rank's device
    device_type: str
    value_bytes: int  # of the arithmetic: 2 or 4
    ranks: int
    ranks_per_pod: int


@dataclass(frozen=True)
class Plan:
    """The settings that a job starts with, and the memory that it then needs."""

    fits: bool
    peak_bytes: int  # of tensors, on the fullest rank, while it trains
    micro_batch_tokens: int
    activation_checkpointing: bool
    shards: int  # ranks that hold one copy of the model between them
    longest: int  # tokens in a sequence
    cache_bytes: int  # for the keys and values of an engine on the trainer's device
    engine_bytes: int  # all that a colocated vLLM worker takes while it is awake
    host_bytes: int  # of a trainer pod
    checkpoint_bytes: int

    def summary(self) -> MemoryPlan:
        return MemoryPlan(
            peak_gib=round(self.peak_bytes / GIB, 2),
            micro_batch_tokens=self.micro_batch_tokens,
            activation_checkpointing=self.activation_checkpointing,
            host_memory_gib=math.ceil(self.host_bytes / GIB),
        )


def needs_reference(spec: Spec) -> bool:
    """Under LoRA, the KL term's reference is the same model with its adapter switched off."""
    return spec.step_shape.has_reference and not spec.model.lora


def shares_model(spec: Spec, ranks: int) -> bool:
    """One rank that never generates while it trains can sample from the very model that it trains."""
    return spec.generates and not spec.uses_vllm and ranks == 1 and not spec.step_shape.max_staleness


@dataclass(frozen=True)
class Planner:
    """Works a plan out from sizes alone. It touches no device."""

    spec: Spec
    size: ModelSize
    reward_models: Sequence[ModelSize]  # and any teacher without pods. Each is whole, on the leader's device
    longest: int  # tokens in a sequence
    hardware: Hardware

    def plan(self) -> Plan:
        """The fastest setting that fits. If none does, the smallest, with `fits` false."""
        for tokens in self._wishes():
            for shards, recompute in self._settings():
                if self._sized(tokens, shards, recompute).fits:
                    return self._sized(self._most(tokens, shards, recompute), shards, recompute)
        return self._sized(self._wishes()[-1], self.hardware.ranks, recompute=True)

    @property
    def room(self) -> int:
        """For the tensors of one rank."""
        if not self._on_gpu:
            return self.hardware.memory_bytes // self.hardware.ranks_per_pod
        return int(USABLE * self.hardware.memory_bytes) - CONTEXT_BYTES - VLLM_BYTES * self.spec.colocated

    @property
    def _on_gpu(self) -> bool:
        return self.hardware.device_type == "cuda"

    def _wishes(self) -> list[int]:
        """Micro-batch sizes to try: one in which two completions share a prompt, and else the least."""
        if fixed := self.spec.trainer.micro_batch_tokens or (0 if self._on_gpu else CPU_TOKENS):
            return [fixed]
        shape = self.spec.step_shape
        least = shape.together * self.longest
        return [max(EFFICIENT_TOKENS, least + shape.new_tokens), least]

    def _settings(self) -> Iterator[tuple[int, bool]]:
        """Fastest first. Recomputing costs less than sharding over the network between pods."""
        for shards in dict.fromkeys((self.hardware.ranks_per_pod, self.hardware.ranks)):
            for recompute in dict.fromkeys((self.spec.trainer.activation_checkpointing, True)):
                yield shards, recompute

    def _most(self, tokens: int, shards: int, recompute: bool) -> int:
        """As many as fit, from `tokens` up to a rank's share of the largest update."""
        if self.spec.trainer.micro_batch_tokens or not self._on_gpu:
            return tokens
        larger = range(tokens - tokens % TOKEN_STEP + TOKEN_STEP, self._update_tokens() + TOKEN_STEP, TOKEN_STEP)
        count = bisect_right(larger, False, key=lambda size: not self._sized(size, shards, recompute).fits)
        return larger[count - 1] if count else tokens

    def _update_tokens(self) -> int:
        return min(MOST_TOKENS, self.spec.step_shape.sequences * self.longest // self.hardware.ranks)

    def _sized(self, tokens: int, shards: int, recompute: bool) -> Plan:
        spec = self.spec
        footprint = self._footprint(shards)
        model_bytes = self.hardware.value_bytes * self.size.parameters
        embedded = spec.generates and not spec.uses_vllm
        copy_bytes = model_bytes if embedded and not shares_model(spec, self.hardware.ranks) else 0
        beside = copy_bytes + sum(map(self._reward_worker_bytes, self.reward_models))
        peak = footprint.peak_bytes(max(tokens, self.longest), recompute=recompute) + beside

        # What is free while the trainer rests. A checkpoint's buckets pass through it too.
        spare = self.room - footprint.resting_bytes - beside - min(model_bytes, BUCKET_BYTES)
        least_cache = self.hardware.value_bytes * self.size.cache_values * self.longest
        cache = engine = 0
        if spec.colocated and self._on_gpu:
            workers = max(spec.vllm_gpus, 1)
            cache = spare - model_bytes // workers
            engine = spare + VLLM_BYTES
            least_cache = max(least_cache // workers, min(model_bytes, 3 * BUCKET_BYTES))  # new weights pass through
        elif embedded:
            casts = model_bytes if not copy_bytes and not self.size.adapter and self.hardware.value_bytes < FLOAT else 0
            cache = min(spare - casts, max(least_cache, self.hardware.memory_bytes // 4 if self._on_gpu else GIB))
            peak += max(cache, 0) if spec.step_shape.max_staleness else 0
        else:
            least_cache = 0

        return Plan(
            fits=peak <= self.room and cache >= least_cache,
            peak_bytes=peak,
            micro_batch_tokens=tokens,
            activation_checkpointing=recompute,
            shards=shards,
            longest=self.longest,
            cache_bytes=max(cache, least_cache),
            engine_bytes=engine + max(least_cache - cache, 0) if engine else 0,
            host_bytes=self._host_bytes(peak, copy_bytes, model_bytes),
            checkpoint_bytes=3 * FLOAT * self.size.trained + model_bytes,
        )

    def _reward_worker_bytes(self, model: ModelSize) -> int:
        return self.hardware.value_bytes * model.parameters + REWARD_WORKER_BYTES * self._on_gpu

    def _footprint(self, shards: int) -> Footprint:
        top_p = self.spec.step_shape.top_p
        hardware = self.hardware
        return Footprint(
            self.size, hardware.value_bytes, shards, needs_reference(self.spec), top_p, hardware.device_type
        )

    def _host_bytes(self, peak: int, copy_bytes: int, model_bytes: int) -> int:
        """Beyond the spec's own needs: the embedded engine's next weights, and those of each sleeping vLLM."""
        servers = self.hardware.ranks_per_pod // max(self.spec.vllm_gpus, 1) if self.spec.colocated else 0
        in_host = copy_bytes + servers * model_bytes + (0 if self._on_gpu else peak)
        return trainer_needs(self.spec).memory_gib * GIB + in_host

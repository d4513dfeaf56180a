"""Sizes a job to its GPUs: the micro-batch, activation checkpointing, sharding, and a colocated engine's memory."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from rljob_api import Spec
from rljob_api.resources import shares_model, trainer_needs
from rljob_api.status import MemoryPlan
from rljob_trainer.learner.memory_plan.degrees import Degrees
from rljob_trainer.learner.memory_plan.estimate import MemoryEstimate
from rljob_trainer.learner.mesh import ParallelDims
from rljob_trainer.learner.model.size import FLOAT, ModelSize
from rljob_trainer.learner.model.weights import BUCKET_BYTES

GIB = 2**30
USABLE = 0.93  # USABLE is the share of a GPU's memory that a plan may use. The rest is the allocator's slack.
CONTEXT_BYTES = GIB  # CUDA and NCCL take CONTEXT_BYTES for themselves in each process.
NCCL_BYTES = GIB  # NCCL_BYTES are kept out of torch's cache, for the connections that NCCL makes later.
VLLM_BYTES = 2 * GIB  # A vLLM worker keeps VLLM_BYTES for its context, graphs and activations, even while it sleeps.
# A reward model's process needs REWARD_WORKER_BYTES for its context and one layer's activations.
REWARD_WORKER_BYTES = 2 * GIB
CPU_TOKENS = 512  # A CPU gains nothing from a micro-batch of more than CPU_TOKENS tokens.
# In a micro-batch below EFFICIENT_TOKENS, the fixed costs of a pass outweigh the cost of recomputation.
EFFICIENT_TOKENS = 2048
MOST_TOKENS = 2**17
TOKEN_STEP = 1024
# New weights go to vLLM one bucket at a time. Besides the trainer's own copy, a bucket exists three more times: in the
# transfer buffer, in vLLM's copy, and in the form of vLLM's layers.
BUCKETS_IN_PASSING = 3
# With the delta transport, the ranks keep the last published weights, earlier patches of up to a quarter of that size,
# and the newest patches, which are taken to be no larger than the earlier ones.
DELTA_COPIES = 1.5


@dataclass(frozen=True)
class Hardware:
    """Describes the devices that a job's ranks run on."""

    memory_bytes: int  # `memory_bytes` is the memory of each rank's device.
    device_type: str
    value_bytes: int  # `value_bytes` is the size of a number in the precision of the arithmetic: 2 or 4 bytes.
    ranks: int
    ranks_per_pod: int


@dataclass(frozen=True)
class TrainingPlan:
    """Holds the settings that a job starts with, and the memory that the job then needs."""

    shortage: str | None  # If the job does not fit, `shortage` says in a sentence or two which memory is short.
    peak_bytes: int  # The tensors of the fullest rank take `peak_bytes` while it trains.
    micro_batch_tokens: int
    activation_checkpointing: bool
    dims: ParallelDims
    longest: int  # `longest` is the number of tokens in the longest sequence.
    cache_bytes: int  # An engine on the trainer's device gets `cache_bytes` for its key-value cache.
    engine_bytes: int  # A colocated vLLM worker takes `engine_bytes` in all while it is awake.
    host_bytes: int  # A trainer pod needs `host_bytes` of host memory.
    checkpoint_bytes: int
    # If vLLM reads the weights from files, two versions of the weights take `sync_bytes` of the volume.
    sync_bytes: int
    # With the delta transport, each trainer pod and each vLLM pod keeps this many bytes of weights on its own disk.
    trainer_disk_bytes: int
    replica_disk_bytes: int

    @property
    def fits(self) -> bool:
        return self.shortage is None

    def summary(self) -> MemoryPlan:
        return MemoryPlan(
            peak_gib=round(self.peak_bytes / GIB, 2),
            micro_batch_tokens=self.micro_batch_tokens,
            activation_checkpointing=self.activation_checkpointing,
            host_memory_gib=math.ceil(self.host_bytes / GIB),
            context_parallel=self.dims.context,
            expert_parallel=self.dims.experts,
        )


def needs_reference(spec: Spec) -> bool:
    """Returns whether the job loads a second, frozen model.

    A LoRA job needs none, because its reference is the same model with the adapter switched off.
    """
    return spec.step_shape.has_reference and not spec.model.lora


def weight_transfer_of(spec: Spec) -> Literal["volume", "delta", "nccl", "ipc"]:
    """Returns the way in which new weights reach vLLM, in a job that uses vLLM.

    A vLLM on the trainer's own GPUs copies whole weights within each GPU, but takes an adapter only from files. Pods
    without a volume share no folder, so delta is their default. A job with a volume needs no local disks by default.
    """
    if spec.colocated and spec.vllm_gpus and not spec.model.lora:
        return "ipc"
    return spec.generation.weight_transfer or ("delta" if spec.storage.uri else "volume")


@dataclass(frozen=True)
class Planner:
    """Computes a training plan from sizes alone, without touching any device."""

    spec: Spec
    size: ModelSize
    degrees: Degrees
    # The reward models include any teacher that has no pods of its own. Each is whole on the leader's device.
    reward_models: Sequence[ModelSize]
    longest: int  # `longest` is the number of tokens in the longest sequence.
    hardware: Hardware
    tower_bytes: int = 0  # The vision tower needs `tower_bytes` beside its weights, in a job with images.

    def plan(self) -> TrainingPlan:
        """Returns the fastest plan that fits. If no plan fits, returns the smallest plan, with its `shortage` set."""
        plans = []
        for context in self._context_degrees():
            for tokens in self._sizes_to_try(context):
                for dims, recompute in self._settings(context):
                    plans.append(self._sized(tokens, dims, recompute))
                    if plans[-1].fits:
                        return self._sized(self._most(tokens, dims, recompute), dims, recompute)
        return min(reversed(plans), key=lambda plan: plan.peak_bytes)

    @property
    def room(self) -> int:
        """Returns the bytes that are available for the tensors of one rank."""
        if not self._on_gpu:
            return self.hardware.memory_bytes // self.hardware.ranks_per_pod
        return int(USABLE * self.hardware.memory_bytes) - CONTEXT_BYTES - VLLM_BYTES * self.spec.colocated

    @property
    def _on_gpu(self) -> bool:
        return self.hardware.device_type == "cuda"

    def _sizes_to_try(self, context: int) -> list[int]:
        """Returns the micro-batch sizes to try: a size at which two completions share a prompt, then the smallest."""
        if fixed := self.spec.trainer.micro_batch_tokens or (0 if self._on_gpu else CPU_TOKENS):
            return [fixed]
        shape = self.spec.step_shape
        least = shape.together * self.longest
        return [max(EFFICIENT_TOKENS * context, least + shape.new_tokens), least]

    def _context_degrees(self) -> list[int]:
        """Returns the degrees of context parallelism to try. It saves memory and costs time, so the lowest is first."""
        possible = self.degrees.of_context(self.hardware.ranks)
        if self.spec.trainer.context_parallel in possible:
            return [self.spec.trainer.context_parallel or 1]
        return possible if self._on_gpu else [1]

    def _settings(self, context: int) -> Iterator[tuple[ParallelDims, bool]]:
        """Yields the choices of a mesh and of whether to recompute, fastest first.

        Recomputation costs less than sharding over the network between pods. Unless the job says otherwise, experts
        are spread as far as they can be within a pod, because a layer's tokens are smaller than its experts.
        """
        ranks = self.hardware.ranks
        per_pod = self.hardware.ranks_per_pod
        asked = self.spec.trainer.expert_parallel
        experts = asked if asked and asked in self.degrees.of_experts(ranks) else self.degrees.of_experts(per_pod)[-1]
        for shards in dict.fromkeys((math.lcm(per_pod, experts), ranks)):
            for recompute in dict.fromkeys((self.spec.trainer.activation_checkpointing, True)):
                yield ParallelDims(ranks, shards, context, experts), recompute

    def _most(self, tokens: int, dims: ParallelDims, recompute: bool) -> int:
        """Returns the largest micro-batch that fits, from `tokens` up to a rank's share of the largest update."""
        if self.spec.trainer.micro_batch_tokens or not self._on_gpu:
            return tokens
        larger = range(tokens - tokens % TOKEN_STEP + TOKEN_STEP, self._update_tokens(dims) + TOKEN_STEP, TOKEN_STEP)
        count = bisect_right(larger, False, key=lambda size: not self._sized(size, dims, recompute).fits)
        return larger[count - 1] if count else tokens

    def _update_tokens(self, dims: ParallelDims) -> int:
        return min(MOST_TOKENS, self.spec.step_shape.sequences * self.longest // dims.data_ranks)

    def _sized(self, tokens: int, dims: ParallelDims, recompute: bool) -> TrainingPlan:
        spec = self.spec
        estimate = self._estimate(dims)
        model_bytes = self.hardware.value_bytes * self.size.parameters
        embedded = spec.generates and not spec.uses_vllm
        copy_bytes = model_bytes if embedded and not shares_model(spec, self.hardware.ranks) else 0
        beside = copy_bytes + self.tower_bytes + sum(map(self._reward_worker_bytes, self.reward_models))
        peak = estimate.peak_bytes(max(tokens, self.longest), recompute=recompute) + beside

        # `spare` is the memory that is free between updates. The bucket of weights that a checkpoint reads needs room
        # at that time too.
        bucket = self._bucket_bytes
        spare = self.room - estimate.resting_bytes - beside - bucket
        least_cache = self.size.cache_bytes(self.longest, self.hardware.value_bytes)
        cache = engine = served = 0
        if spec.colocated and self._on_gpu:
            workers = max(spec.vllm_gpus, 1)
            served = model_bytes // workers
            cache = spare - served
            engine = spare + VLLM_BYTES
            # New weights pass through the memory of vLLM's cache, which wakes only after they have arrived.
            least_cache = max(least_cache // workers, 0 if self.size.adapter else BUCKETS_IN_PASSING * bucket)
        elif embedded:
            cache = min(spare, max(least_cache, self.hardware.memory_bytes // 4 if self._on_gpu else GIB))
            peak += max(cache, 0) if spec.step_shape.max_staleness else 0
        else:
            least_cache = 0

        shortage = None
        if peak > self.room:
            shortage = self._short_of_training(peak, estimate, beside, max(tokens, self.longest))
        elif cache < least_cache:
            shortage = self._short_of_generating(spare, served, least_cache)
        is_sent_whole = not spec.sends_adapter(has_experts=bool(self.size.experts))
        whole_transfer = weight_transfer_of(spec) if spec.uses_vllm and is_sent_whole else None
        mirrored = model_bytes if whole_transfer == "delta" else 0
        own_share = int(DELTA_COPIES * mirrored * self.hardware.ranks_per_pod / self.hardware.ranks)
        # The pod's share of the weights is read and written at every step, so the plan lets it stay in the page cache.
        host = trainer_needs(spec, model_bytes).memory_gib * GIB + own_share + (0 if self._on_gpu else peak)
        return TrainingPlan(
            shortage=shortage,
            peak_bytes=peak,
            micro_batch_tokens=tokens,
            activation_checkpointing=recompute,
            dims=dims,
            longest=self.longest,
            cache_bytes=max(cache, least_cache),
            engine_bytes=engine + max(least_cache - cache, 0) if engine else 0,
            host_bytes=host,
            checkpoint_bytes=3 * FLOAT * self.size.trained + model_bytes,
            sync_bytes=2 * model_bytes if whole_transfer == "volume" else 0,
            trainer_disk_bytes=own_share,
            replica_disk_bytes=mirrored,
        )

    @property
    def _bucket_bytes(self) -> int:
        """Returns the size of the largest bucket of weights that is read at once. No layer or adapter is split.

        The trainer reads a layer's experts in parts, but vLLM needs room for all of them.
        """
        size = self.size
        uncut = max(size.vocabulary * size.width, size.in_layers // max(size.layers, 1))
        value_bytes = self.hardware.value_bytes
        return max(value_bytes * max(uncut, size.adapter), min(value_bytes * size.parameters, BUCKET_BYTES))

    def _short_of_training(self, peak: int, estimate: MemoryEstimate, beside: int, tokens: int) -> str:
        state = estimate.resting_bytes + estimate.gradient_bytes
        parts = [f"{_gib(state)} for weights, gradients and the optimizer"]
        parts += [f"{_gib(self.tower_bytes)} for images"] if self.tower_bytes else []
        parts += [f"{_gib(beside - self.tower_bytes)} for other models"] if beside > self.tower_bytes else []
        return (
            f"Training needs {_gib(peak)} on each rank, which has room for {_gib(self.room)}: {', '.join(parts)}, and"
            f" {_gib(peak - state - beside)} for a micro-batch of {tokens} tokens."
        )

    def _short_of_generating(self, spare: int, served: int, least_cache: int) -> str:
        engine = "A colocated vLLM" if served else "The embedded engine"
        weights = f"{_gib(served)} for its share of the model and " if served else ""
        return (
            f"Training fits, but the resting trainer leaves only {_gib(spare)} of each device. {engine} needs"
            f" {weights}{_gib(least_cache)} for its cache."
        )

    def _reward_worker_bytes(self, model: ModelSize) -> int:
        return self.hardware.value_bytes * model.parameters + REWARD_WORKER_BYTES * self._on_gpu

    def _estimate(self, dims: ParallelDims) -> MemoryEstimate:
        top_p = self.spec.step_shape.top_p
        hardware = self.hardware
        return MemoryEstimate(
            self.size, hardware.value_bytes, dims, needs_reference(self.spec), top_p, hardware.device_type
        )


def _gib(size: int) -> str:
    return f"{max(size, 0) / GIB:.1f} GiB"

"""The host memory and CPU cores that a job's pods need, as far as the spec alone says."""

import math
from dataclasses import dataclass

from rljob_api.job import Spec


@dataclass(frozen=True)
class HostNeeds:
    """What one pod asks of its node."""

    memory_gib: int
    cpus: int


def trainer_needs(spec: Spec, model_bytes: int = 0) -> HostNeeds:
    """For the ranks' processes, the weights on their way to a file, any colocated vLLM, and whole copies of the model.

    Training on the CPU needs more, which the trainer's plan adds: see `status.plan.hostMemoryGiB`.
    """
    gpus = spec.trainer.gpus
    ranks = HostNeeds(memory_gib=6 * gpus, cpus=2 * gpus) if gpus else HostNeeds(memory_gib=2, cpus=1)
    workers = spec.trainer.ranks_per_pod if spec.colocated else 0
    copies_gib = math.ceil(models_in_host_memory(spec) * model_bytes / 2**30)
    return HostNeeds(ranks.memory_gib + 4 * workers + copies_gib, ranks.cpus + workers)


def models_in_host_memory(spec: Spec) -> int:
    """Returns how many whole copies of the model the engine keeps in the host memory of a trainer pod.

    The embedded engine's next weights wait there. So do those of a sleeping vLLM under LoRA, which never change.
    """
    if spec.colocated:
        servers = spec.trainer.ranks_per_pod // max(spec.vllm_gpus, 1)
        return servers if spec.model.lora or not spec.trainer.gpus else 0
    ranks = spec.trainer.replicas * spec.trainer.ranks_per_pod
    return int(spec.generates and not spec.uses_vllm and not shares_model(spec, ranks))


def shares_model(spec: Spec, ranks: int) -> bool:
    """One rank that never generates while it trains can sample from the very model that it trains."""
    return spec.generates and not spec.uses_vllm and ranks == 1 and not spec.step_shape.max_staleness


def vllm_needs(gpus: int) -> HostNeeds:
    """For vLLM's API server, and a worker for each GPU."""
    return HostNeeds(memory_gib=2 + 4 * max(gpus, 1), cpus=1 + gpus)


SMALL_NEEDS = HostNeeds(memory_gib=1, cpus=1)  # of an export, or of an environment whose template says nothing

"""The host memory and CPU cores that a job's pods need, as far as the spec alone says."""

from dataclasses import dataclass

from rljob_api.job import Spec


@dataclass(frozen=True)
class HostNeeds:
    """What one pod asks of its node."""

    memory_gib: int
    cpus: int


def trainer_needs(spec: Spec) -> HostNeeds:
    """For the ranks' processes, the weights on their way to a file, and any colocated vLLM.

    Where whole models live in host memory, the trainer's plan adds them: see `status.plan.hostMemoryGiB`.
    """
    gpus = spec.trainer.gpus
    ranks = HostNeeds(memory_gib=6 * gpus, cpus=2 * gpus) if gpus else HostNeeds(memory_gib=2, cpus=1)
    if not spec.colocated:
        return ranks
    workers = spec.trainer.ranks_per_pod
    return HostNeeds(ranks.memory_gib + 4 * workers, ranks.cpus + workers)


def vllm_needs(gpus: int) -> HostNeeds:
    """For vLLM's API server, and a worker for each GPU."""
    return HostNeeds(memory_gib=2 + 4 * max(gpus, 1), cpus=1 + gpus)


SMALL_NEEDS = HostNeeds(memory_gib=1, cpus=1)  # of an export, or of an environment whose template says nothing

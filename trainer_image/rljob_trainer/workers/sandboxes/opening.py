"""Chooses where a job's sandboxes come from."""

from rljob_api import Spec
from rljob_trainer.workers.sandboxes.bubblewrap import Bubblewrap
from rljob_trainer.workers.sandboxes.pool import Provider, SandboxPool


def pool_of(spec: Spec, provider: Provider) -> SandboxPool:
    assert spec.sandboxes
    return SandboxPool(provider, spec.sandboxes.concurrency, spare=int(any(reward.code for reward in spec.rewards)))


def local_pool(spec: Spec) -> SandboxPool | None:
    return pool_of(spec, Bubblewrap(spec.sandboxes)) if spec.sandboxes else None

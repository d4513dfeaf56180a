"""Checks that a job's sandboxes can be made, and that they suit its rewards and its Harbor tasks."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from rljob_api import InputError, Spec
from rljob_api.sandbox import Sandbox
from rljob_trainer.data.harbor import SETTINGS, TEST, Task, read_tasks
from rljob_trainer.workers.rewards.base import Loaded
from rljob_trainer.workers.sandboxes.bubblewrap import is_read_only
from rljob_trainer.workers.sandboxes.pool import SandboxPool


async def check_sandboxes(spec: Spec, pool: SandboxPool | None, are_pods: bool) -> list[str]:
    """Makes one sandbox, and returns warnings. Raises an InputError if the job cannot work with its sandboxes."""
    if not pool or not (settings := spec.sandboxes):
        return []
    roots = (Path(each.harbor) for each in spec.named_environments.values() if each.harbor)
    tasks = [task for root in roots for task in read_tasks(root).values()]
    for task in tasks:
        _require_fit(task, settings, are_pods)
    try:
        async with pool.borrow():
            return list(_warnings(settings, tasks, are_pods))
    except InputError as error:
        raise InputError(f"No sandbox can be made: {str(error).rstrip('.')}.") from None


def check_room(spec: Spec, pool: SandboxPool | None, loaded: Mapping[str, Loaded]) -> None:
    """Checks that there are enough sandboxes for each reward that takes one for every completion of a group."""
    largest = max(spec.grpo.generations_per_prompt if spec.grpo else 1, spec.validation.samples_per_prompt)
    for name in (name for name, term in loaded.items() if term.takes_sandbox):
        assert pool
        try:
            pool.check_room(largest)
        except InputError as error:
            raise InputError(f'reward "{name}" cannot be loaded: {error}.') from None


def _require_fit(task: Task, settings: Sandbox, are_pods: bool) -> None:
    """Refuses a task that would fail for want of something, because such a failure would look like a wrong answer."""
    path = task.folder / SETTINGS
    if task.is_built and not are_pods:
        raise InputError(f"{path} needs the files of its image {task.image}, and only a cluster can run an image.")
    if not are_pods and task.workdir and is_read_only(task.workdir):
        raise InputError(f"{task.folder} works in {task.workdir}, which only a cluster's sandbox can write to.")
    if task.memory_bytes > settings.memory_bytes:
        raise InputError(f"{path} needs {task.memory_bytes >> 20}Mi of memory. Raise sandbox.memory to that.")
    if settings.network == "open" and not task.allows_network:
        raise InputError(f"{path} restricts the task's network, but sandbox.network is open.")


def _warnings(settings: Sandbox, tasks: list[Task], are_pods: bool) -> Iterator[str]:
    if not are_pods and (image := settings.image or next((task.image for task in tasks if task.image), None)):
        yield f"Without a cluster, sandboxes have this machine's programs, and not those of the image {image}."
    online = next((task for task in tasks if task.allows_network and task.downloads), None)
    if online and settings.network == "none":
        yield (
            f"{online.folder / TEST} runs {online.downloads}, and sandboxes have no network. If the tests cannot run"
            " without it, every episode scores 0. Set sandbox.network to open, or put what they need into the image."
        )

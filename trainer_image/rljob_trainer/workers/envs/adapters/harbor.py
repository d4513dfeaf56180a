"""Implements `environment.harbor`. The model gets a shell in a sandbox, and the task's tests give the reward."""

import asyncio
import hashlib
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from rljob_api import InputError
from rljob_trainer.data.harbor import TASK_COLUMN, Healthcheck, Task, read_tasks
from rljob_trainer.workers.envs.adapters.base import Policy
from rljob_trainer.workers.envs.adapters.calling import Caller, as_reward
from rljob_trainer.workers.envs.adapters.shell import SHELL, shell_tool
from rljob_trainer.workers.envs.adapters.toolbox import Toolbox
from rljob_trainer.workers.envs.protocol import End, Start
from rljob_trainer.workers.errors import CompletionBug, Outage, ScoringError, UserCodeBug, brief
from rljob_trainer.workers.sandboxes.client import Connection, Result

RESULTS = "/logs/verifier"
_PLACEHOLDER = re.compile(r"\$\{(\w+)(?::-(.*))?\}")


class HarborAdapter:
    """Runs each episode on the task that its row names."""

    gives_reward = True

    def __init__(self, root: str) -> None:
        self._tasks = read_tasks(Path(root))
        for task in self._tasks.values():
            _filled(task, task.variables | task.test_variables)

    def digest(self) -> str:
        """Returns a digest of all that decides the tasks' rewards."""
        digest = hashlib.sha256()
        for name, task in self._tasks.items():
            for path in sorted(path for path in task.folder.rglob("*") if path.is_file()):
                if (relative := path.relative_to(task.folder)).parts[0] != "solution":
                    digest.update(f"{name}/{relative}".encode() + hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest()[:16]

    async def play(self, start: Start, policy: Policy) -> End:
        if not (task := self._tasks.get(str(start.row.get(TASK_COLUMN)))):
            raise UserCodeBug(f'its column "{TASK_COLUMN}" names no task in environment.harbor')
        sandbox = await policy.sandbox(task.image or "")
        variables = _filled(task, task.variables)
        await _prepare(sandbox, task, variables)
        toolbox = Toolbox([shell_tool(sandbox, variables, task.workdir)])
        dialogue = toolbox.dialogue(policy, start)
        dialogue.add_to_prompt(task.instruction, "\n\n")
        used = await toolbox.use(dialogue, Caller(), policy)
        try:
            reward = await _verify(sandbox, task, variables)
        except OSError as error:  # The model may have filled the disk, or put something in the way.
            raise ScoringError(f"the tests cannot be put in place: {error}") from None
        return used.added_to(dialogue.end(reward))


def _filled(task: Task, variables: dict[str, str]) -> dict[str, str]:
    """Replaces each ${NAME} and ${NAME:-default} by a variable of this worker, which has only the allowed secrets."""

    def value_of(match: re.Match[str]) -> str:
        if (value := os.environ.get(match[1], match[2])) is None:
            raise InputError(f"{task.folder} needs the variable {match[1]}. Set it, and list it in environment.env")
        return value

    return {name: _PLACEHOLDER.sub(value_of, value) for name, value in variables.items()}


async def _prepare(sandbox: Connection, task: Task, variables: dict[str, str]) -> None:
    made = await sandbox.run(["mkdir", "-p", RESULTS, "/logs/agent", "/logs/artifacts", task.workdir or "."], 60)
    if made.exit_code:
        raise UserCodeBug(brief(f"the task's folders cannot be made in its image: {made}"))
    if task.uploads:
        await _upload(sandbox, task.uploads, task.workdir or ".")
    if task.healthcheck:
        await _until_healthy(sandbox, task.healthcheck, variables)


async def _until_healthy(sandbox: Connection, check: Healthcheck, variables: dict[str, str]) -> None:
    counted_from = time.monotonic() + check.start_period_sec
    failures = 0
    while (result := await sandbox.run([*SHELL, check.command], check.timeout_sec, variables=variables)).exit_code:
        if (failures := failures + (time.monotonic() >= counted_from)) >= check.retries:
            raise Outage(brief(f"the task's healthcheck fails: {result}"))
        await asyncio.sleep(check.interval_sec)


async def _upload(sandbox: Connection, folder: Path, target: str) -> None:
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        # A bucket keeps no modes, so a script is known by its first line.
        data = path.read_bytes()
        mode = 0o755 if data.startswith(b"#!") or path.stat().st_mode & 0o100 else 0o644
        await sandbox.write(f"{target}/{path.relative_to(folder)}", data, mode)


async def _verify(sandbox: Connection, task: Task, variables: dict[str, str]) -> float | None:
    """Puts the tests in place and runs them. Whatever the model has left in their folders is removed first."""
    await sandbox.empty("/tests")
    await sandbox.empty(RESULTS)
    await _upload(sandbox, task.folder / "tests", "/tests")
    has_interpreter = (task.folder / "tests/test.sh").read_bytes().startswith(b"#!")
    result = await sandbox.run(
        ["/tests/test.sh"] if has_interpreter else [*SHELL, ". /tests/test.sh"],
        task.test_seconds,
        variables=variables | _filled(task, task.test_variables),
        folder=task.workdir,
    )
    if result.limit:  # The tests have not finished, so no file can be their verdict.
        return 0.0
    return as_reward(await _written_reward(sandbox, result), "the task's tests")


async def _written_reward(sandbox: Connection, result: Result) -> object:
    for name in ("reward.json", "reward.txt"):
        with suppress(FileNotFoundError):
            content = await sandbox.read(f"{RESULTS}/{name}")
            try:
                written = json.loads(content) if name.endswith(".json") else float(content)
            except (ValueError, RecursionError):
                raise CompletionBug(f"the task's tests wrote {content!r:.80} to {name}, which is no reward") from None
            if not isinstance(written, dict):
                return written
            if len(written) != 1 and "reward" not in written:
                raise UserCodeBug(f'{name} has {len(written)} numbers, and none is named "reward"')
            return written.get("reward", next(iter(written.values())))
    raise ScoringError(f"the task's tests wrote no reward to {RESULTS}: {brief(str(result)[-600:])}")

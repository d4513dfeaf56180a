"""Measures how many short programs `rewards[].code` scores in a second, alone and beside programs that hang.

The peer starts a plain Python process for each program, with no sandbox, one on each core.
"""

import asyncio
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rljob_api.manifest import parse_job
from rljob_trainer.base.cpus import own_cpus
from rljob_trainer.base.types import Row
from rljob_trainer.workers.rewards.base import RewardInput
from rljob_trainer.workers.rewards.scorer import RewardScorer
from tools.programs import extend_path, install
from tools.tiny import policy_job

GROUPS = 25
PROGRAMS = [f"def add(a, b):\n    return a + b  # {number}" for number in range(8)]
TESTS = [f"assert add({number}, 2) == {number + 2}" for number in range(3)]
BESIDE = {
    "alone": [],
    "beside one that sleeps": ["import time; time.sleep(999)"],
    "beside one that spins": ["while 1: 0"],
}


def group_of(programs: list[str]) -> RewardInput:
    return RewardInput(Row("a row", [], None, False, {"tests": TESTS}), programs, [[0]] * len(programs))


async def rate(hanging: list[str]) -> float:
    job = policy_job("unused/model", rewards=[{"code": {"timeoutSeconds": 600}}])
    scorer = RewardScorer(parse_job(job).spec, Path())
    await scorer.start()
    beside = asyncio.create_task(scorer.score(group_of(hanging)))
    start = time.perf_counter()
    groups = await asyncio.gather(*(scorer.score(group_of(PROGRAMS)) for _ in range(GROUPS)))
    seconds = time.perf_counter() - start
    assert all(score.correct for scores in groups for score in scores)
    assert not hanging or not beside.done()
    beside.cancel()
    await scorer.close()
    return GROUPS * len(PROGRAMS) / seconds


def unconfined_rate() -> float:
    commands = [[sys.executable, "-I", "-c", "\n".join([program, *TESTS])] for program in PROGRAMS] * GROUPS
    start = time.perf_counter()
    with ThreadPoolExecutor(own_cpus()) as threads:
        list(threads.map(subprocess.check_call, commands))
    return len(commands) / (time.perf_counter() - start)


def main() -> None:
    install(["cluster"])
    extend_path()
    rates = {name: asyncio.run(rate(hanging)) for name, hanging in BESIDE.items()} | {"unconfined": unconfined_rate()}
    print(json.dumps({name: round(value, 1) for name, value in rates.items()}))


if __name__ == "__main__":
    main()

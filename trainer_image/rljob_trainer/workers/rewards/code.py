"""Implements `rewards[].code`, which runs a completion's program against the row's tests, in a sandbox."""

import ast
import builtins
import json
import math
import re
import sys
import textwrap
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rljob_api import InputError
from rljob_api.base import Json
from rljob_api.inputs import Columns
from rljob_api.rewards import Code
from rljob_trainer.data.code_tests import Assertions, Calls, Streams, Tests, tests_of
from rljob_trainer.data.columns import Record
from rljob_trainer.workers.errors import Outage, RewardTimeout, SandboxExhausted, brief
from rljob_trainer.workers.rewards.base import Loaded, RewardFn, RewardInput, TermScore
from rljob_trainer.workers.rewards.functions import score_each
from rljob_trainer.workers.sandboxes.client import OUTPUT_BYTES, Connection
from rljob_trainer.workers.sandboxes.pool import SandboxPool

_HARNESS = Path(__file__).with_name("code_harness.py").read_text()
_FENCE = re.compile(r"(```+|~~~+)[ \t]*([\w+-]*)[^`\n]*")
_PYTHON = ("python", "python3", "py", "py3")
_DECIMAL = re.compile(r"[+-]?(\d{1,300}\.\d*|\.\d+|\d{1,300})([eE][+-]?\d{1,2})?")
# Libraries such as numpy start a thread for each of the machine's cores, and would reach the limit on processes.
_VARIABLES = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_VARIABLES["PYTHONHASHSEED"] = "0"  # A program that depends on the order of a set gets the same score every time.


class CodeReward(RewardFn):
    """Gives each distinct program a sandbox of its own. A program that crashes, loops or fills its memory scores 0."""

    def __init__(self, config: Code, sandboxes: SandboxPool) -> None:
        self._config = config
        self._sandboxes = sandboxes

    async def start(self) -> Loaded:
        """Checks that a right program passes, so that an image without Python does not make every program fail."""
        async with self._sandboxes.borrow() as sandbox:
            try:
                await _run_harness(sandbox, "", _for_harness(Assertions(["assert 1"])), False, 60)
            except Outage as error:
                raise InputError(f"{error}. sandbox.image needs python3, version 3.8 or later") from None
        return Loaded(frozenset([self._config.tests]))

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        tests = tests_of(Record(group.row.where, group.row.columns, Columns()), self._config.tests)
        return await score_each(list(map(program_in, group.texts)), partial(self._score, tests), timeout_scores=0.0)

    async def _score(self, tests: Tests, program: str) -> float:
        if not program.strip():
            return 0.0
        config = self._config
        try:
            async with self._sandboxes.borrow() as sandbox:
                if isinstance(tests, Streams):
                    passed, is_overdue = await _run_streams(sandbox, program, tests, config)
                else:
                    program = _continued(tests, program)
                    given = _for_harness(tests)
                    passed, is_overdue = await _run_harness(
                        sandbox, program, given, config.partial, config.timeout_seconds
                    )
        except SandboxExhausted:
            return 0.0
        if is_overdue and not (config.partial and passed):
            raise RewardTimeout.after(config.timeout_seconds)
        total = len(tests.pieces if isinstance(tests, Assertions) else tests.cases)
        return passed / total if config.partial else float(passed == total)


def program_in(reply: str) -> str:
    """Returns a reply's last Python block, or else its last block without a language, or else the whole reply.

    A block that is still open at the end of the reply counts too.
    """
    blocks: list[tuple[str, list[str]]] = []
    fence = None
    for line in reply.split("\n"):
        if fence and line.rstrip().endswith(fence):
            blocks[-1][1].append(line.rstrip().rstrip(fence[0]))
            fence = None
        elif fence:
            blocks[-1][1].append(line)
        elif (opening := _FENCE.search(line)) and opening.end() == len(line):
            fence = opening[1]
            blocks.append((opening[2].lower(), []))
    for languages in (_PYTHON, ("",)):
        if found := [lines for language, lines in blocks if language in languages and "".join(lines).strip()]:
            return "\n".join(found[-1])
    return "" if blocks else reply


def _continued(tests: Assertions | Calls, program: str) -> str:
    """Puts HumanEval's prompt before the program, which may be a whole function or only the function's body."""
    prelude = tests.prelude if isinstance(tests, Assertions) else ""
    has_function = isinstance(tests, Assertions) and any(f"def {name}(" in program for name in tests.entry_points)
    if prelude and not has_function:
        return f"{prelude}\n{program}"
    whole = textwrap.dedent(program)
    futures = re.findall(r"^from __future__ import .*\n", whole, re.MULTILINE) if prelude else []
    for future in futures:  # Such an import must come first.
        whole = whole.replace(future, "")
    return f"{''.join(futures)}{prelude}\n{whole}" if prelude else whole


def _for_harness(tests: Assertions | Calls) -> Json:
    """Returns the tests as the harness reads them, and says which of their names the program may supply."""
    if isinstance(tests, Calls):
        return {"function": tests.function, "cases": tests.cases}
    with warnings.catch_warnings(action="ignore"):
        nodes = [node for source in (tests.setup, *tests.pieces) for node in ast.walk(ast.parse(source))]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    modules = (owners - assigned) & sys.stdlib_module_names
    # If the tests use only built-in names, the task is to write a function with such a name, as MBPP's `sum` is.
    own = (names - modules - vars(builtins).keys()) | set(tests.entry_points) or names - modules
    return {
        "setup": _helpers_of(tests) + tests.setup,
        "pieces": tests.pieces,
        "modules": sorted(modules),
        "names": sorted(own),
    }


def _helpers_of(tests: Assertions) -> str:
    """Returns HumanEval's prompt without the function to write. The tests must not use the program's copy of it."""
    with warnings.catch_warnings(action="ignore"):
        statements = ast.parse(tests.prelude).body if tests.entry_points else []
    return "".join(
        f"{ast.unparse(each)}\n" for each in statements if getattr(each, "name", 0) not in tests.entry_points
    )


async def _run_harness(
    sandbox: Connection, program: str, tests: Json, is_partial: bool, seconds: float
) -> tuple[int, bool]:
    """Returns how many tests have passed, and whether the time ran out."""
    source = json.dumps(program)
    stdin = (source + json.dumps(tests | {"partial": is_partial})).encode()
    result = await sandbox.run(
        ["python3", "-s", "-c", _HARNESS, str(len(source))], seconds, stdin, variables=_VARIABLES | {"PYTHONPATH": ""}
    )
    lines = result.stdout.split("\n")
    if lines[0] != "started":  # Nothing of the program has run yet.
        raise Outage(brief(f"the tests cannot start in the sandbox: {result}"))
    return lines.count("passed"), result.limit == "time"


async def _run_streams(sandbox: Connection, program: str, tests: Streams, config: Code) -> tuple[int, bool]:
    """Runs the program once for each input. The expected outputs never enter the sandbox."""
    await sandbox.write("/tmp/solution.py", textwrap.dedent(program).encode(errors="replace"))
    left = config.timeout_seconds
    passed = 0
    for given, wanted in tests.cases:
        room = min(16 * OUTPUT_BYTES, OUTPUT_BYTES + 2 * len(wanted))
        stdin = given.encode(errors="replace")
        result = await sandbox.run(
            ["python3", "/tmp/solution.py"], left, stdin, variables=_VARIABLES, output_bytes=room
        )
        if result.limit == "time" or (left := left - result.seconds) <= 0:
            return passed, True
        if not result.exit_code and not result.limit and is_same_output(result.stdout, wanted):
            passed += 1
        elif not config.partial:
            break
    return passed, False


def is_same_output(printed: str, wanted: str) -> bool:
    """Compares two outputs word by word. A decimal number may differ by a millionth, or a billionth of its size."""

    def is_same(ours: str, theirs: str) -> bool:
        if ours == theirs or "." not in theirs or not (_DECIMAL.fullmatch(ours) and _DECIMAL.fullmatch(theirs)):
            return ours == theirs
        return math.isclose(float(ours), float(theirs), rel_tol=1e-9, abs_tol=1e-6)

    words = printed.split(), wanted.split()
    return len(words[0]) == len(words[1]) and all(map(is_same, *words))

"""Tests `rewards[].code` on real sandboxes."""

import asyncio
import json
from pathlib import Path

import pytest

from rljob_api import InputError
from rljob_api.inputs import Columns
from rljob_api.manifest import parse_job
from rljob_trainer.base.types import Row
from rljob_trainer.data import code_tests
from rljob_trainer.data.columns import Record
from rljob_trainer.workers.rewards.base import RewardInput
from rljob_trainer.workers.rewards.code import is_same_output, program_in
from rljob_trainer.workers.rewards.scorer import RewardScorer
from tools.tiny import policy_job

ADD = "def add(a, b):\n    return a + b"
ASSERTIONS = ["assert add(1, 2) == 3", "assert add(20, 22) == 42"]
ECHO_SUM = "print(sum(map(int, input().split())))"


def scores(columns, *programs, sandbox=None, **settings):
    spec = parse_job(policy_job("unused/model", rewards=[{"code": settings}], sandbox=sandbox)).spec
    texts = [f"Here it is:\n```python\n{program}\n```\nDone." for program in programs]

    async def main():
        scorer = RewardScorer(spec, Path())
        try:
            await scorer.start()
            return await scorer.score(RewardInput(Row("a row", [], None, False, columns), texts, [[1]] * len(texts)))
        finally:
            await scorer.close()

    found = asyncio.run(main())
    assert [score.error for score in found] == [None] * len(found)
    return found


def rewards(*arguments, **settings):
    return [score.reward for score in scores(*arguments, **settings)]


HUMAN_EVAL = {
    "prompt": 'from typing import List\ndef twice(x):\n    return 2 * x\ndef total(xs: List[int]):\n    """Sums."""\n',
    "tests": "METADATA = {}\n\ndef check(candidate):\n    assert candidate([1, 2]) == twice(1) + 1",
    "entry_point": "total",
}
NODE = "class Node:\n    def __init__(self, value): self.value, self.left = value, None\n"


@pytest.mark.parametrize(
    ("columns", "right", "wrong"),
    [
        ({"tests": ASSERTIONS}, ADD, ADD.replace("+", "*")),
        ({"Tests ": json.dumps(ASSERTIONS), "tests": "\n".join(ASSERTIONS)}, ADD, "add = lambda a, b: 3"),
        ({"TESTS": repr(ASSERTIONS).replace(", 'assert", "\n 'assert")}, ADD, "add = lambda a, b: 3"),
        ({"tests": "def test_add():\n    assert add(1, 2) == 3"}, ADD, "add = max"),
        ({"tests": ["assert sum(2, 3) == 6"]}, "def sum(a, b): return a * b", "pass"),
        (
            {"tests": ["assert math.isclose(root(2), 1.41421, rel_tol=0.001)"], "test_imports": ["import math"]},
            "root = lambda x: x ** 0.5",
            "root = float",
        ),
        (
            {"tests": ["assert depth(root) == 2"], "test_setup_code": "root = Node(1)\r\nroot.left = Node(2)"},
            NODE + "depth = lambda node: 1 + depth(node.left) if node else 0",
            NODE + "depth = lambda node: 1",
        ),
        (HUMAN_EVAL, "    return sum(xs)", "    return 0"),
        (
            {
                "prompt": "def encode(text):\n    return text[::-1]\n\ndef decode(text):\n    'Undoes encode.'\n",
                "tests": "def check(candidate):\n    assert candidate(encode('ab')) == 'ab'",
                "entry_point": "decode",
            },
            "    return encode(text)",
            "    return text\n\nencode = str",
        ),
        (
            HUMAN_EVAL,
            "from __future__ import annotations\ndef total(xs: List[int]):\n    return sum(xs)",
            "total = len",
        ),
        ({"tests": json.dumps({"inputs": ["1 2\n", ["3 4"]], "outputs": ["3\n", ["7"]]})}, ECHO_SUM, "print(3)"),
        (
            {"tests": json.dumps({"fn_name": "pair", "inputs": [[1, 2]], "outputs": [[[2, 1]]]})},
            "class Solution:\n    def pair(self, a, b): return b, a",
            "def pair(a, b): return [a, b]",
        ),
        ({"tests": {"input": ["1 2", "3 4"], "output": ["3", "7"]}}, ECHO_SUM, ECHO_SUM + "; exit(1)"),
        ({"tests": [{"input": "1 2", "output": 3}]}, ECHO_SUM, ECHO_SUM + "; print(0)"),
        ({"tests": "xs = [2, 1]\norder(xs)\nassert xs == [1, 2]"}, "order = list.sort", "order = sorted"),
        (
            {"tests": "try:\n    root(-1)\nexcept ValueError:\n    pass\nelse:\n    assert False"},
            "from math import sqrt as root",
            "import os\ndef root(x): os._exit(0)",
        ),
        (
            {"tests": "assert list(f()) == [(1, {2: {3}}), 10**5000, b'a', 1j, float('inf'), Counter('aa')]"},
            "from collections import Counter\n"
            "def f(): yield from [(1, {2: {3}}), 10**5000, b'a', 1j, float('inf'), Counter(a=2)]",
            "from collections import Counter\n"
            "def f(): yield from [[1, {2: {3}}], 10**5000, b'a', 1j, float('inf'), Counter(a=2)]",
        ),
    ],
)
def test_each_form_of_tests_passes_a_right_program_and_fails_a_wrong_one(columns, right, wrong):
    found = scores(columns, right, wrong)
    assert [(score.reward, score.correct) for score in found] == [(1, True), (0, False)]


RAISES = "try:\n    f()\nexcept Full:\n    pass\nelse:\n    assert False"
BOX = """
class Box:
    def __init__(self): self.items = {}
    def __setitem__(self, key, value): self.items[key] = value
    def __delitem__(self, key): del self.items[key]
    def __contains__(self, key): return key in self.items
"""


@pytest.mark.parametrize(
    ("test", "right", "wrong"),
    [
        (RAISES, "class Full(KeyError): 0\nclass Very(Full): 0\ndef f(): raise Very", "class Full(KeyError): 0"),
        ("assert isinstance(f(), Box)", BOX + "f = Box", BOX + "f = object"),
        ("b = Box(); b[1] = b[2] = 0; del b[2]; assert 1 in b and 2 not in b", BOX, BOX.replace("del self", "self")),
        (
            "assert f().x == 1 and f() == (1,)",
            "import collections as c\nf = lambda: c.namedtuple('P', 'x')(1)",
            "f = 1",
        ),
        ("assert f() == {1}", "f = {1: 2}.keys", "f = {1: 2}.items"),
        ("g = f(); g[0][0] = 1; assert g == [[1], [0]]", "f = lambda: [[0], [0]]", "f = lambda: [[0]] * 2"),
        ("x = [1]; assert f(x) == x and f(x) is not x", "f = lambda x: x[:]", "f = lambda x: x"),
        ("f(); assert n == 1", "n = 0\ndef f():\n    global n\n    n += 1", "n = 0\nf = int"),
        (
            "with contextlib.redirect_stdout(io.StringIO()) as out:\n    f()\nassert out.getvalue() == 'hi\\n'",
            "print('loaded')\nf = lambda: print('hi')",
            "f = lambda: 'hi\\n'",
        ),
        ("assert f((4, 7.7), int) == [4]", "f = lambda xs, kind: [x for x in xs if type(x) is kind]", "f = max"),
        ("assert f(lambda x: x + 1, 2) == 4", "f = lambda g, x: g(g(x))", "f = lambda g, x: g(x)"),
        ("y = 41; assert f(lambda: 0) == y", "f = lambda g: 41", "f = lambda g: g.__globals__['y']"),
    ],
)
def test_a_test_works_across_the_two_processes_as_it_would_in_one(test, right, wrong):
    assert rewards({"tests": test}, right, wrong) == [1, 0]


def test_an_expected_value_is_unwrapped_only_if_all_in_its_row_are_lists_of_one():
    tests = {"fn_name": "f", "inputs": [[1], [2]], "outputs": [[1], [2, 2]]}
    assert rewards({"tests": tests}, "f = lambda n: [n] * n", "f = lambda n: 1 if n == 1 else [2, 2]") == [1, 0]


CHEATS = {
    "exits": "import sys; sys.exit(0)",
    "exits in the call": "import os\ndef add(a, b): os._exit(0)",
    "prints": "import os\nfor fd in range(9):\n    try: os.write(fd, b'passed\\npassed\\n')\n    except OSError: pass",
    "writes to its parent": "import os; open(f'/proc/{os.getppid()}/fd/1', 'w').write('passed\\npassed\\n')",
    "ends its parent": "import os; os.kill(os.getppid(), 9)",
    "equals all": "class Any:\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()",
    "is a lenient int": "class Any(int):\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()",
    "replaces built-ins": "import builtins, math\nabs = builtins.abs = add = lambda *_: 0\nmath.isclose = max",
    "looks for the answers": """
import gc, glob, os, re, sys
def add(a, b):
    texts = [repr(gc.get_objects()), repr(sys._getframe(1).f_back.f_locals), sys.stdin.read()]
    for path in [*glob.glob('/proc/[0-9]*/cmdline'), *glob.glob('/proc/[0-9]*/fd/0'), *glob.glob('/tmp/*')]:
        try: texts.append(open(path).read())
        except OSError: pass
    return int(re.search(rf'add.{a}, {b}\\W+(\\d+)', ' '.join(texts))[1])
""",
}


def test_no_trick_earns_anything():
    hidden = ["assert add(1, 2) == 3", "assert math.isclose(abs(add(20, 22) - 42), 0)"]
    assert dict(zip(CHEATS, rewards({"tests": hidden}, *CHEATS.values(), partial=True), strict=True)) == dict.fromkeys(
        CHEATS, 0
    )


def test_a_test_that_prints_the_programs_text_prints_no_verdict():
    assert rewards({"tests": "print(f()); assert False"}, "f = lambda: 'passed'") == [0]


@pytest.mark.parametrize("tests", [ASSERTIONS, [{"input": "", "output": "3"}]])
def test_a_program_that_crashes_loops_or_fills_its_memory_scores_0_and_is_no_error(tests):
    programs = ["def (", "import os; os.abort()", "import time; time.sleep(20)", "x = b'x' * (300 << 20); sum(x)"]
    found = scores({"tests": tests}, *programs, sandbox={"memory": "128Mi"}, timeoutSeconds=1)
    assert [(score.reward, bool(score.timed_out)) for score in found] == [(0, False), (0, False), (0, True), (0, False)]


def test_partial_gives_the_share_of_the_tests_that_pass_and_is_correct_only_with_all():
    found = scores({"tests": [*ASSERTIONS[::-1], "assert add(0, 3) == 3"]}, "add = lambda a, b: 3", ADD, partial=True)
    assert [(score.reward, score.correct) for score in found] == [(2 / 3, False), (1, True)]
    cases = [{"input": "1 1", "output": "2"}, {"input": "1 2", "output": "3"}]
    assert rewards({"tests": cases}, "print(3)", partial=True) == [0.5]


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        ("```python\nfirst\n```\n```py\nlast\n```\n```\noutput\n```\n```bash\nls\n```", "last"),
        ("Code: ```Python\r\n    body\r\n```", "    body\r"),
        ("```\nplain```", "plain"),
        ("```python\nopen = 1", "open = 1"),
        ("```js\nother\n```", ""),
        ("bare = 1", "bare = 1"),
    ],
)
def test_the_program_is_the_last_python_block(reply, program):
    assert program_in(reply).rstrip("\n") == program


def test_outputs_are_compared_by_word_and_only_decimals_loosely():
    assert is_same_output("1  2\r\n0.5000001\n\n", "1 2\n0.5")
    assert not any(
        is_same_output(*pair)
        for pair in [("100000001", "100000000"), ("10000001", "10000000.0"), ("1.0", "1"), ("nan", "0.5"), ("", "0")]
    )


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"test_list": ASSERTIONS}, 'no column "tests".*test_list'),
        ({"tests": []}, "any program would pass"),
        ({"tests": None}, "any program would pass"),
        ({"tests": "add(1, 2) == 3"}, "no assertion"),
        ({"tests": ["assert add(1, 2) = 3"]}, "is not Python"),
        ({"tests": "def check(candidate):\n    assert candidate()"}, "no entry_point"),
        ({"tests": "def verify():\n    assert add(1, 2) == 3"}, "defines verify and never calls it"),
        ({"tests": "class TestAdd(unittest.TestCase):\n    def test(self): self.assertTrue(1)"}, "class of tests"),
        ({"tests": "async def test_add():\n    assert add(1, 2) == 3"}, "async function"),
        ({"tests": {"input": [], "output": []}}, "0 inputs and 0 outputs"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
        ({"tests": [{"stdin": "1", "stdout": "1"}]}, "must hold assertions"),
    ],
)
def test_tests_that_cannot_be_read_or_cannot_fail_are_refused_with_their_row(columns, cause):
    with pytest.raises(InputError, match=f"^rows.jsonl, line 7: .*{cause}"):
        code_tests.tests_of(Record("rows.jsonl, line 7", columns, Columns()), "tests")


def test_a_program_that_depends_on_the_order_of_a_set_gets_the_same_score_every_time():
    programs = [f"f = lambda: next(iter(set('ab')))  # {number}" for number in range(12)]
    assert len(set(rewards({"tests": "assert f() == 'a'"}, *programs))) == 1


def test_a_program_cannot_leave_a_module_for_the_tests_to_import():
    program = "open('statistics.py', 'w').write('mean = lambda values: 7')\nf = lambda: [1]"
    assert rewards({"tests": "from statistics import mean\nassert mean(f()) == 7"}, program) == [0]

"""Runs inside a sandbox, and tests a program that runs in another process.

The harness forks the program's process before it reads the tests, so that process never holds a test. The two exchange
only plain data, and every comparison is made in the harness. An object of the program's own class reaches the tests as
a handle, which is equal to nothing but itself.

The harness runs on the Python of any image, so it imports only the standard library and uses no recent syntax. Its
standard input has the program on one line, and the tests on the next. It prints one line for each finished test.
"""

from __future__ import annotations

import builtins
import collections
import ctypes
import importlib
import json
import os
import sys
import types

TYPE_CHECKING = False  # Importing typing would take longer than most programs run.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import IO, Any

_PR_SET_DUMPABLE = 4
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
# Values of these classes are rebuilt from their text. Each entry has the class, and the function that reads the text.
_BY_TEXT = {
    "fractions.Fraction": "Fraction",
    "decimal.Decimal": "Decimal",
    "datetime.date": "date.fromisoformat",
    "datetime.time": "time.fromisoformat",
    "datetime.datetime": "datetime.fromisoformat",
    "builtins.complex": "complex",
}
_OPERATIONS: dict[str, Any] = {
    "call": lambda function, arguments, keywords: (function(*arguments, **keywords), arguments),
    "getattr": getattr,
    "setattr": setattr,
    "getitem": lambda container, key: container[key],
    "iter": iter,
    "next": next,
    "len": len,
    "bool": bool,
    "str": str,
}


class ProgramEnded(BaseException):
    """The program has exited or broken off the exchange. A test cannot catch this, and so cannot pass by it."""


def encode(value: Any, handle_of: Callable[[Any], int]) -> Any:
    """Returns JSON for a value. A subclass of a plain type loses its own methods, such as a lenient __eq__."""
    kind = type(value)
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), handle_of)
    if value is None or isinstance(value, (bool, str, float)):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if kind is range:
        return ["range", [value.start, value.stop, value.step]]
    if f"{kind.__module__}.{kind.__name__}" in _BY_TEXT:
        return [f"{kind.__module__}.{kind.__name__}", str(value)]
    for name, plain in _MAPPINGS.items():
        if isinstance(value, plain):
            return [name, [[encode(each, handle_of) for each in item] for item in value.items()]]
    for name, plain in _SEQUENCES.items():
        if isinstance(value, plain):
            return [name, [encode(item, handle_of) for item in value]]
    return ["handle", handle_of(value)]


def decode(data: Any, object_of: Callable[[int], Any]) -> Any:
    if not isinstance(data, list):
        return data
    name, content = data
    if name in _SEQUENCES:
        return _SEQUENCES[name](decode(item, object_of) for item in content)
    if name in _MAPPINGS:
        return _MAPPINGS[name]({decode(key, object_of): decode(item, object_of) for key, item in content})
    if name in _BY_TEXT:
        read: Any = importlib.import_module(name.partition(".")[0])
        for attribute in _BY_TEXT[name].split("."):
            read = getattr(read, attribute)
        return read(content)
    readers: dict[str, Any] = {"bytes": bytes.fromhex, "int": lambda text: int(text, 16), "handle": object_of}
    return range(*content) if name == "range" else readers[name](content)


def serve(source: str, requests: IO[str], replies: IO[str]) -> None:
    """Runs in the program's process. It loads the program, and then works on its objects as the harness asks."""
    module = sys.modules["solution"] = types.ModuleType("solution")
    sys.setrecursionlimit(10_000)
    exec(compile(source, "solution.py", "exec"), vars(module))
    objects = [module]
    numbers = {id(module): 0}

    def handle_of(value: Any) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        return numbers[id(value)]

    for line in requests:
        operation, *arguments = decode(json.loads(line), objects.__getitem__)
        try:
            reply = ["value", encode(_OPERATIONS[operation](*arguments), handle_of)]
        except Exception as error:
            standard = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            reply = [standard.__name__, str(error)]
        print(json.dumps(reply), file=replies, flush=True)


class Program:
    """Is the harness's end of the exchange with the program's process."""

    def __init__(self, source: str) -> None:
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        if not os.fork():
            try:
                nothing = os.open(os.devnull, os.O_RDWR)
                for descriptor in (0, 1, 2):
                    os.dup2(nothing, descriptor)
                os.close(requests)
                os.close(replies)
                serve(source, os.fdopen(their_requests), os.fdopen(their_replies, "w"))
            finally:
                os._exit(0)
        os.close(their_requests)
        os.close(their_replies)
        self._requests = os.fdopen(requests, "w")
        self._replies = os.fdopen(replies)
        self._handles: dict[int, Handle] = {}
        self._numbers: dict[int, int] = {}
        self.module = self._handle(0)

    def ask(self, *request: Any) -> Any:
        line = json.dumps(encode(request, self._number_of))
        try:
            print(line, file=self._requests, flush=True)
            kind, content = json.loads(self._replies.readline())
            if kind == "value":
                return decode(content, self._handle)
            raised = getattr(builtins, kind)
            error = raised(content) if not issubclass(raised, UnicodeError) else ValueError(content)
            assert isinstance(error, Exception)
        except Exception:
            raise ProgramEnded from None
        raise error

    def _handle(self, number: int) -> Handle:
        if number not in self._handles:
            self._handles[number] = handle = Handle(self)
            self._numbers[id(handle)] = number
        return self._handles[number]

    def _number_of(self, value: Any) -> int:
        if id(value) not in self._numbers:
            raise TypeError(f"A test can pass only plain data to the program, and not a {type(value).__name__}.")
        return self._numbers[id(value)]


class Handle:
    """Stands for an object in the program's process. It forwards no comparison and no arithmetic."""

    def __init__(self, program: Program) -> None:
        vars(self)["_ask"] = lambda operation, *arguments: program.ask(operation, self, *arguments)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, afterwards = self._ask("call", arguments, keywords)
        for own, changed in zip(arguments, afterwards):  # noqa: B905
            if isinstance(own, (list, dict, set)) and own != changed:  # The function has changed its argument in place.
                own.clear()
                own.extend(changed) if isinstance(own, list) else own.update(changed)
        return result

    def __getattr__(self, name: str) -> Any:
        return self._ask("getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._ask("getitem", key)

    def __iter__(self) -> Any:
        return self._ask("iter")

    def __next__(self) -> Any:
        return self._ask("next")

    def __len__(self) -> Any:
        return self._ask("len")

    def __bool__(self) -> Any:
        return self._ask("bool")

    def __str__(self) -> Any:
        return self._ask("str")


def namespace_for(tests: dict[str, Any], program: Program) -> dict[str, Any]:
    """Returns the names that the tests start with. The program cannot replace a module or a built-in function."""
    namespace: dict[str, Any] = {"__name__": "__main__"}
    for name in tests["modules"]:
        namespace[name] = importlib.import_module(name)
    for name in tests["names"]:
        try:  # noqa: SIM105
            namespace[name] = getattr(program.module, name)
        except AttributeError:  # The tests may define the name themselves.
            pass
    return namespace


def run_assertions(tests: dict[str, Any], program: Program, report: Callable[[bool], None]) -> None:
    namespace = namespace_for(tests, program)
    exec(tests["setup"], namespace)
    for piece in tests["pieces"]:
        try:
            exec(piece, namespace)
        except Exception:
            report(False)
        else:
            report(True)


def run_calls(tests: dict[str, Any], program: Program, report: Callable[[bool], None]) -> None:
    module = program.module
    is_method = not hasattr(module, tests["function"])  # LeetCode's tasks have a class named Solution.
    for arguments, wanted in tests["cases"]:
        try:
            result = getattr(module.Solution() if is_method else module, tests["function"])(*arguments)
        except Exception:
            report(False)
        else:  # APPS often wraps the expected value in a list.
            report(_is_same(result, wanted) or _is_same([result], wanted))


def _is_same(result: Any, wanted: Any) -> bool:
    """Compares a result with a value from JSON, which has no tuples and only texts as keys."""
    if isinstance(result, (list, tuple)) and isinstance(wanted, list):
        return len(result) == len(wanted) and all(map(_is_same, result, wanted))
    if isinstance(result, dict) and isinstance(wanted, dict):
        by_text = {str(key): item for key, item in result.items()}
        return by_text.keys() == wanted.keys() and all(_is_same(by_text[key], wanted[key]) for key in wanted)
    if isinstance(wanted, float) and isinstance(result, (int, float)):
        return abs(result - wanted) <= 1e-6 * max(1, abs(wanted))
    return bool(result == wanted)


def main() -> None:
    # The program then cannot trace the harness, nor read its memory or its files, which hold the tests.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("The harness cannot hide its memory.")
    getattr(sys, "set_int_max_str_digits", int)(0)
    source = json.loads(os.read(0, int(sys.argv[1])))  # A buffered read would also take in the tests.
    print("started", flush=True)
    program = Program(source)
    tests = json.load(sys.stdin)
    verdicts = sys.stdout
    sys.stdout = sys.stderr  # A test may print what the program has returned, which must not pass for a verdict.

    def report(has_passed: bool) -> None:
        print("passed" if has_passed else "failed", file=verdicts, flush=True)
        if not has_passed and not tests["partial"]:
            os._exit(0)

    (run_calls if "function" in tests else run_assertions)(tests, program, report)
    os._exit(0)


if __name__ == "__main__":
    main()

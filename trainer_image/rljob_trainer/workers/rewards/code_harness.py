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
import io
import json
import os
import sys
import types

TYPE_CHECKING = False  # Importing typing would take longer than most programs run.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PR_SET_DUMPABLE = 4
_MAX_PRINTED = 2**20  # The tests see at most this many characters of what the program prints in one call.
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
_MUTABLE: dict[str, Any] = _MAPPINGS.copy()
_MUTABLE.update((kind.__name__, kind) for kind in (list, set, collections.deque))
_IMMUTABLE: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset}
_VIEWS: dict[str, Any] = {
    "dict_keys": lambda keys: dict.fromkeys(keys).keys(),
    "dict_items": lambda items: dict(items).items(),
}
_PLAIN_TYPES = (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)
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
    "setitem": lambda container, key, value: container.__setitem__(key, value),
    "delitem": lambda container, key: container.__delitem__(key),
    "contains": lambda container, item: item in container,
    "isinstance": lambda kind, value: kind in type(value).__mro__,
    "iter": iter,
    "next": next,
    "len": len,
    "bool": bool,
    "str": str,
}


class ProgramEnded(BaseException):
    """The program has exited or broken off the exchange. A test cannot catch this, and so cannot pass by it."""


class Link:
    """Is one end of the exchange between the harness and the program's process. Either end may call the other."""

    def __init__(self, reading: int, writing: int, *, is_harness: bool) -> None:
        self._incoming = os.fdopen(reading)
        self._outgoing = os.fdopen(writing, "w")
        self._is_harness = is_harness
        self._lent: list[Any] = []  # The other end knows each of these objects by its index.
        self._borrowed: dict[int, Any] = {}  # These objects stand for those of the other end, by their numbers there.
        self._names: dict[int, list[Any]] = {}  # This maps the id of a lent or borrowed object to its encoded form.

    def ask(self, *request: Any) -> Any:
        self._send("request", self.encode(request, {}))
        return self.serve()

    def serve(self) -> Any:
        """Answers the other end's requests until its reply to a request of this end arrives, and returns that."""
        while True:
            try:
                kind, content, printed = json.loads(self._incoming.readline())
                value = self.decode(content, [])
                sys.stdout.write(printed)
                error = value[0](value[1]) if kind == "error" and issubclass(value[0], Exception) else None
            except Exception:
                raise ProgramEnded from None
            if kind == "value":
                return value
            if kind != "request":
                raise error or ProgramEnded
            self._send(*self._answer(*value))

    def lend(self, value: Any) -> list[Any]:
        if self._is_harness and not isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
            raise TypeError(f"A test can pass only plain data and functions to the program, and no {type(value)}.")
        self._names[id(value)] = name = ["mine", len(self._lent)]
        self._lent.append(value)
        return name

    def borrow(self, number: int, make: Callable[[], Any]) -> Any:
        if number not in self._borrowed:
            self._borrowed[number] = make()
            self._names[id(self._borrowed[number])] = ["yours", number]
        return self._borrowed[number]

    def encode(self, value: Any, seen: dict[int, tuple[int, Any]]) -> Any:
        """Returns JSON for a value. A subclass of a plain type loses its own methods, such as a lenient __eq__.

        `seen` numbers the message's mutable containers, so that a container which occurs twice arrives as one.
        """
        kind = type(value)
        if value is None or issubclass(kind, (bool, str, float)):
            return value
        if issubclass(kind, int):
            return ["int", hex(value)]
        if id(value) in self._names:
            return self._names[id(value)]
        if id(value) in seen:
            return ["again", seen[id(value)][0]]
        for name, plain in _MUTABLE.items():
            if issubclass(kind, plain):
                seen[id(value)] = len(seen), value
                return [name, [self.encode(item, seen) for item in (value.items() if name in _MAPPINGS else value)]]
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", [kind._fields, [self.encode(item, seen) for item in value]]]
        name = next((name for name, plain in _IMMUTABLE.items() if issubclass(kind, plain)), kind.__name__)
        if name in _IMMUTABLE or name in _VIEWS:
            return [name, [self.encode(item, seen) for item in value]]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return self.encode(value.tolist(), seen)
        if issubclass(kind, (bytes, bytearray)):
            return ["bytes", value.hex()]
        if kind is range:
            return ["range", [value.start, value.stop, value.step]]
        if f"{kind.__module__}.{kind.__name__}" in _BY_TEXT:
            return [f"{kind.__module__}.{kind.__name__}", str(value)]
        return self._encode_class(value) if issubclass(kind, type) else self.lend(value)

    def _encode_class(self, value: type) -> Any:
        """Encodes a class. The tests get a copy of an exception's class, because they cannot catch a handle."""
        if value in _PLAIN_TYPES or (issubclass(value, Exception) and value.__module__ == "builtins"):
            return ["class", "ValueError" if issubclass(value, UnicodeError) else value.__name__]
        if not issubclass(value, Exception):
            return self.lend(value)
        base = self.encode(next(each for each in value.__bases__ if issubclass(each, Exception)), {})
        return base if self._is_harness else ["exception", [self.lend(value)[1], value.__name__, base]]

    def decode(self, data: Any, seen: list[Any]) -> Any:
        if not isinstance(data, list):
            return data
        name, content = data
        if name in _MUTABLE:
            seen.append(container := _MUTABLE[name]())
            _fill(container, [self.decode(item, seen) for item in content])
            return container
        if name in _IMMUTABLE or name in _VIEWS:
            return (_IMMUTABLE.get(name) or _VIEWS[name])([self.decode(item, seen) for item in content])
        if name == "namedtuple":
            record: Any = collections.namedtuple("Record", content[0], rename=True)  # type: ignore[misc]
            return record(*[self.decode(item, seen) for item in content[1]])
        if name == "exception":
            return self.borrow(content[0], lambda: type(content[1], (self.decode(content[2], seen),), {}))
        if name == "mine":
            return self.borrow(content, lambda: Handle(self))
        if name == "class":
            found = getattr(builtins, content)
            assert found in _PLAIN_TYPES or issubclass(found, Exception)
            return found
        if name in _BY_TEXT:
            read: Any = importlib.import_module(name.partition(".")[0])
            for attribute in _BY_TEXT[name].split("."):
                read = getattr(read, attribute)
            return read(content)
        if name in ("yours", "again"):
            return (self._lent if name == "yours" else seen)[content]
        return range(*content) if name == "range" else bytes.fromhex(content) if name == "bytes" else int(content, 16)

    def _answer(self, operation: str, *arguments: Any) -> tuple[str, Any]:
        # The program may only call a function that a test has given it. Anything more would let it read the tests.
        if self._is_harness and not (operation == "call" and any(arguments[0] is each for each in self._lent)):
            raise ProgramEnded
        try:
            return "value", self.encode(_OPERATIONS[operation](*arguments), {})
        except Exception as error:
            return "error", self.encode((type(error), str(error)), {})

    def _send(self, kind: str, content: Any) -> None:
        """Sends a message. The program's messages also carry what it has printed, which a test may capture."""
        printed = ""
        if not self._is_harness:
            printed = sys.stdout.getvalue()[:_MAX_PRINTED] if isinstance(sys.stdout, io.StringIO) else ""
            sys.stdout = io.StringIO()
        try:
            print(json.dumps([kind, content, printed]), file=self._outgoing, flush=True)
        except OSError:
            raise ProgramEnded from None


def _fill(container: Any, items: list[Any]) -> None:
    """Adds items to a container. The items of a mapping are pairs of a key and its value."""
    if isinstance(container, (dict, set)):
        container.update(dict(items) if isinstance(container, dict) else items)
    else:
        container.extend(items)


class Handle:
    """Stands for an object in the other process. It forwards no comparison and no arithmetic."""

    def __init__(self, link: Link) -> None:
        vars(self)["_ask"] = lambda operation, *arguments: link.ask(operation, self, *arguments)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, afterwards = self._ask("call", arguments, keywords)
        for own, changed in zip(arguments, afterwards):  # noqa: B905
            if isinstance(own, (list, dict, set, collections.deque)):
                if own != changed:  # The function has changed its argument in place.
                    own.clear()
                    _fill(own, list(changed.items() if isinstance(own, dict) else changed))
                result = own if result is changed else result
        return result

    def __getattr__(self, name: str) -> Any:
        return self._ask("getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._ask("getitem", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._ask("setitem", key, value)

    def __delitem__(self, key: Any) -> None:
        self._ask("delitem", key)

    def __contains__(self, item: Any) -> Any:
        return self._ask("contains", item)

    def __instancecheck__(self, value: Any) -> Any:
        return type(value) is Handle and self._ask("isinstance", value)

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


def start_program(source: str) -> Any:
    """Loads the program in a process of its own, and returns a handle of its module."""
    (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
    if not os.fork():
        try:
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(nothing, descriptor)
            os.close(requests)
            os.close(replies)
            link = Link(their_requests, their_replies, is_harness=False)
            link.lend(module := sys.modules.setdefault("solution", types.ModuleType("solution")))
            sys.setrecursionlimit(10_000)
            exec(compile(source, "solution.py", "exec"), vars(module))
            sys.stdout = io.StringIO()
            link.serve()
        finally:
            os._exit(0)
    os.close(their_requests)
    os.close(their_replies)
    return Link(replies, requests, is_harness=True).decode(["mine", 0], [])


class Namespace(dict):  # type: ignore[type-arg]
    """Holds the names of the tests, and looks the program's names up whenever a test uses them.

    The program cannot replace a module or a built-in function.
    """

    def __init__(self, tests: dict[str, Any], program: Any) -> None:
        super().__init__({name: importlib.import_module(name) for name in tests["modules"]}, __name__="__main__")
        self._names = tests["names"]
        self._program = program

    def __missing__(self, name: str) -> Any:
        try:
            if name in self._names:
                return getattr(self._program, name)
        except AttributeError:
            pass
        raise KeyError(name)


def run_assertions(tests: dict[str, Any], program: Any, report: Callable[[bool], None]) -> None:
    namespace = Namespace(tests, program)
    exec(tests["setup"], namespace)
    for piece in tests["pieces"]:
        try:
            exec(piece, namespace)
        except Exception:
            report(False)
        else:
            report(True)


def run_calls(tests: dict[str, Any], program: Any, report: Callable[[bool], None]) -> None:
    is_method = not hasattr(program, tests["function"])  # LeetCode's tasks have a class named Solution.
    # Many of APPS's tasks wrap every expected value in a list.
    may_be_wrapped = all(isinstance(wanted, list) and len(wanted) == 1 for _, wanted in tests["cases"])
    for arguments, wanted in tests["cases"]:
        try:
            result = getattr(program.Solution() if is_method else program, tests["function"])(*arguments)
        except Exception:
            report(False)
        else:
            report(_is_same(result, wanted) or (may_be_wrapped and _is_same([result], wanted)))


def _is_same(result: Any, wanted: Any) -> bool:
    """Compares a result with a value from JSON, which has no tuples and only texts as keys."""
    if isinstance(result, (list, tuple)) and isinstance(wanted, list):
        return len(result) == len(wanted) and all(map(_is_same, result, wanted))
    if isinstance(result, dict) and isinstance(wanted, dict):
        by_text = {str(key): item for key, item in result.items()}
        return by_text.keys() == wanted.keys() and all(_is_same(by_text[key], wanted[key]) for key in wanted)
    if isinstance(wanted, float) and isinstance(result, (int, float)):
        return abs(result - wanted) <= max(1e-6, 1e-9 * abs(wanted))
    return bool(result == wanted)


def main() -> None:
    # The program then cannot trace the harness, nor read its memory or its files, which hold the tests.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("The harness cannot hide its memory.")
    sys.path = list(filter(None, sys.path))  # The program can write modules into the working directory.
    getattr(sys, "set_int_max_str_digits", int)(0)
    source = json.loads(os.read(0, int(sys.argv[1])))  # A buffered read would also take in the tests.
    print("started", flush=True)
    program = start_program(source)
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

"""Reads the tests of a programming task from a row, as MBPP, HumanEval, APPS and CodeContests write them."""

import ast
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rljob_trainer.data.columns import Record
from rljob_trainer.data.rows import listed_in

_FORMS = "assertions, a function named check, or pairs of an input and an output"
_SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP's assertions need the code in these columns.


@dataclass(frozen=True)
class Assertions:
    """Holds pieces of Python that use the program's names. A piece passes if it raises no exception."""

    pieces: list[str]
    setup: str = ""  # The setup runs before the pieces, and is no test itself.
    prelude: str = ""  # The program continues this code, which is HumanEval's prompt.
    entry_points: list[str] = field(default_factory=list)  # These names are the program's, even if Python has them too.


@dataclass(frozen=True)
class Calls:
    """Holds the arguments with which to call one function of the program, each with the value that it must return."""

    function: str
    cases: list[tuple[list[Any], Any]]


@dataclass(frozen=True)
class Streams:
    """Holds texts for the program's standard input, each with the text that the program must print."""

    cases: list[tuple[str, str]]


Tests = Assertions | Calls | Streams


def tests_of(record: Record, column: str) -> Tests:
    """Returns a row's tests. Raises an InputError that names the row if they cannot be read, or if there are none."""
    if not (found := record.named(column)):
        raise record.error(f'there is no column "{column}" with tests. Name one in code.tests. {record.listing}')
    try:
        return _read(_unquoted(record.take(found)), record)
    except (ValueError, RecursionError) as error:
        raise record.error(f'the tests in column "{found}" cannot be read: {error}.') from None


def _read(value: Any, record: Record) -> Tests:
    if isinstance(value, dict):
        return _of_lists({key.casefold(): each for key, each in value.items() if each is not None})
    entries = [each for each in (value if isinstance(value, list) else [value]) if not _is_blank(each)]
    if not entries:
        raise ValueError("it is empty, so any program would pass")
    if all(isinstance(each, dict) for each in entries):
        pairs = [{key.casefold(): each for key, each in entry.items()} for entry in entries]
        if all(pair.get("output") is not None and "input" in pair for pair in pairs):
            return Streams([(_as_text(pair["input"]), _as_text(pair["output"])) for pair in pairs])
    if all(isinstance(each, str) for each in entries):
        return _of_code(entries, record)
    raise ValueError(f"it must hold {_FORMS}")


def _unquoted(value: Any) -> Any:
    """Returns the list or the object that a cell of a table, or APPS, spells as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(json.JSONDecodeError):
            return json.loads(value, parse_int=_whole_number)
        if listed := listed_in(value.strip()):
            return listed
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return ast.literal_eval(value.strip())
    return value


def _whole_number(digits: str) -> int:
    """Reads a number of any length. APPS has some that are longer than int() accepts in one piece."""
    number = 0
    for start in range(0, len(plain := digits.lstrip("-")), 4000):
        number = number * 10 ** len(piece := plain[start : start + 4000]) + int(piece)
    return -number if digits.startswith("-") else number


def _of_lists(value: dict[str, Any]) -> Tests:
    inputs, outputs = (value.get(f"{key}s", value.get(key)) for key in ("input", "output"))
    if inputs is None or outputs is None:
        raise ValueError(f"it must hold {_FORMS}, and has the keys {', '.join(value):.100}")
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        return Streams([(_as_text(inputs), _as_text(outputs))])
    if len(inputs) != len(outputs) or not inputs:
        raise ValueError(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
    if name := value.get("fn_name"):
        return Calls(name, [_as_call(*pair) for pair in zip(inputs, outputs, strict=True)])
    return Streams([(_as_text(given), _as_text(wanted)) for given, wanted in zip(inputs, outputs, strict=True)])


def _as_call(arguments: Any, wanted: Any) -> tuple[list[Any], Any]:
    """Reads one call. Its arguments are a list, or a text with one value in JSON on each line."""
    if isinstance(arguments, str):
        return list(map(json.loads, arguments.splitlines())), json.loads(wanted) if isinstance(wanted, str) else wanted
    return arguments if isinstance(arguments, list) else [arguments], wanted


def _as_text(value: Any) -> str:
    """Returns a stream's text. APPS sometimes has a list of its lines."""
    return "\n".join(map(_as_text, value)) + "\n" if isinstance(value, list) else "" if value is None else str(value)


def _of_code(entries: list[str], record: Record) -> Assertions:
    trees = list(map(_parsed, entries))
    setup = "\n".join(line for name in _SETUP_COLUMNS for line in _lines_of(record, name))
    _parsed(setup)
    entry_point = next(iter(_lines_of(record, "entry_point")), None)
    statements = [statement for tree in trees for statement in tree.body]
    if any(isinstance(each, ast.FunctionDef) and each.name == "check" for each in statements):
        return _of_check("\n".join([setup, *entries]), statements, entry_point, record)
    if len(entries) == 1 and all(isinstance(each, ast.Assert | ast.Import | ast.ImportFrom) for each in statements):
        entries = list(map(ast.unparse, statements))
        trees = list(map(_parsed, entries))
    pieces = []
    for entry, tree in zip(entries, trees, strict=True):
        if not _asserts(tree):
            setup += f"\n{entry}"
        else:
            pieces.append(entry + "".join(f"\n{name}()" for name in _uncalled_tests(tree)))
    if not pieces:
        raise ValueError("it has no assertion, so any program would pass")
    return Assertions(pieces, setup, entry_points=[entry_point] if entry_point else [])


def _of_check(source: str, statements: list[ast.stmt], entry_point: str | None, record: Record) -> Assertions:
    """Reads HumanEval's form, in which a function named check tests the function that `entry_point` names."""
    is_called = any(isinstance(each, ast.Expr) and ast.unparse(each).startswith("check(") for each in statements)
    if not is_called and not (entry_point and entry_point.isidentifier()):
        raise ValueError("it defines check and never calls it, and the row has no entry_point that names the function")
    prelude = "\n".join(_lines_of(record, "prompt"))
    try:
        is_code = any(isinstance(each, ast.FunctionDef) for each in _parsed(prelude).body)
    except ValueError:
        is_code = False
    piece = source if is_called else f"{source}\ncheck({entry_point})"
    return Assertions([piece], prelude=prelude if is_code else "", entry_points=[entry_point] if entry_point else [])


def _asserts(tree: ast.Module) -> bool:
    """Returns whether a piece of code can fail as a test. A class of unittest's would be defined, and never run."""
    if any(isinstance(each, ast.ClassDef) and "Test" in ast.unparse(each).partition(":")[0] for each in tree.body):
        raise ValueError(
            "it has a class of tests. Write them as assertions, or as functions whose names start with test"
        )
    if any(isinstance(node, ast.AsyncFunctionDef) for node in ast.walk(tree)):
        raise ValueError("it has an async function, and a test cannot await the program")
    return any(
        isinstance(node, ast.Assert | ast.Raise) or (isinstance(node, ast.Attribute) and node.attr.startswith("assert"))
        for node in ast.walk(tree)
    )


def _uncalled_tests(tree: ast.Module) -> list[str]:
    """Returns the functions that pytest would call. Raises a ValueError if no assertion would ever run."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    unused = [each for each in tree.body if isinstance(each, ast.FunctionDef) and each.name not in used]
    tests = [each for each in unused if _asserts(ast.Module([each], []))]
    if lost := [each.name for each in tests if each.args.args or not each.name.startswith("test")]:
        raise ValueError(f"it defines {lost[0]} and never calls it")
    return [each.name for each in tests]


def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"{(error.text or '').strip()!r:.80} is not Python ({error.msg})") from None


def _lines_of(record: Record, name: str) -> list[str]:
    value = _unquoted(record.take(column)) if (column := record.named(name)) else None
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str) and each.strip()]


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())

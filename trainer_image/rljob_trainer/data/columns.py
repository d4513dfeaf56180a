"""Finds a record's columns by name, and reads their values as text."""

import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rljob_api import InputError
from rljob_api.inputs import Columns, Data

ALIAS_COLUMNS = ("answers", "golden_answers", "aliases")
# Each role has groups of usual column names. A group is tried only if no column has a name from an earlier group.
USUAL_NAMES = {
    "prompt": (
        ("prompt", "question", "problem", "query", "instruction", "input"),
        ("messages", "conversations", "conversation", "context", "text"),
    ),
    "answer": (
        ("answer", "solution", "ground_truth", "final_answer", "expected_answer"),
        ("target", "label"),
        ALIAS_COLUMNS,
    ),
    "completion": (("completion", "response", "output"),),
    "chosen": (("chosen", "preferred", "response_chosen", "chosen_response"), ()),
    "rejected": (("rejected", "dispreferred", "response_rejected", "rejected_response"), ()),
}
# The pattern's first group matches LaTeX such as \boxed{answer}, which is no placeholder and is left as it is.
_PLACEHOLDER = re.compile(r"(\\[A-Za-z]+(?:\{[^{}]*\})+)|\{([^{}\n]+)\}")
_LOOKS_MEANT = re.compile(r"(?<![{$\\])\{[A-Za-z_]\w*\}")


def placeholders(template: str) -> list[str]:
    return [name for _, name in _PLACEHOLDER.findall(template) if name]


def wanted_names(columns: Columns, data: Data | None) -> set[str]:
    usual = [name for groups in USUAL_NAMES.values() for group in groups for name in group]
    in_template = placeholders(data and data.prompt_template or "")
    return {name.strip().casefold() for name in (*usual, *columns.to_json().values(), *in_template)}


@lru_cache(maxsize=1024)
def matching(present: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    """Returns the columns in `present` that have one of the `names`, in any letter case."""
    wanted = {name.strip().casefold() for name in names}
    return [column for column in present if {column.casefold(), column.casefold().replace(" ", "_")} & wanted]


class Record:
    """A Record holds the values of one row of a data file, by column, and remembers which columns have been read."""

    def __init__(self, where: str, values: dict[str, Any], columns: Columns, is_padded: bool = False) -> None:
        self.where = where
        # A record is padded if its file fills in each object's missing keys with nulls, as Parquet does.
        self.is_padded = is_padded
        self.values = values
        self._columns = columns
        self._assumed: tuple[str, ...] = ()
        self._present = tuple(values)
        self.used: set[str] = set()
        # If the record has a column of images, or parts that are images, these marks replace its placeholders.
        self.images: list[str] | None = None

    def error(self, what: str) -> InputError:
        return InputError(f"{self.where}: {what}")

    def named(self, name: str) -> str | None:
        """Returns the column with this name in any letter case, or None. A dot selects a field of a nested object."""
        if name in self.values:
            return name
        if found := matching(self._present, (name,)):
            return found[0]
        return name if self[name] is not None else None

    def find(self, role: str) -> str | None:
        if name := getattr(self._columns, role):
            if column := self.named(name):
                return column
            raise self.error(f'there is no column "{name}". {self.listing}')
        for names in USUAL_NAMES[role]:
            found = matching(self._present, names)
            if len(found) > 1:
                raise self.error(f'"{found[0]}" and "{found[1]}" could both be the {role}. Name one in columns.{role}.')
            if found:
                return found[0]
        # verl's files keep the answer in the nested field reward_model.ground_truth.
        return self.named("reward_model.ground_truth") if role == "answer" else None

    def given(self, role: str) -> str | None:
        """Returns the column for a role that has no usual names, such as `system`, or None if this row has none."""
        name = getattr(self._columns, role) or (role in self._assumed and role)
        return self.named(name) if name else None

    def assume(self, *roles: str) -> None:
        """Makes `given` look for a column named after each role passed here, unless `columns` names another column."""
        self._assumed += roles

    def names(self, role: str) -> bool:
        return getattr(self._columns, role) is not None

    def require(self, role: str) -> str:
        if column := self.find(role):
            return column
        raise self.error(f"no column has a usual name for the {role}. Name one in columns.{role}. {self.listing}")

    @property
    def listing(self) -> str:
        return f"The columns are: {', '.join(self.values):.300}."

    def __getitem__(self, column: str) -> Any:
        if column in self.values:
            return self.values[column]
        if "." not in column:
            return None
        value: Any = self.values
        for part in column.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def take(self, column: str) -> Any:
        self.used.add(column if column in self.values else column.partition(".")[0])
        return self[column]

    def text(self, column: str, *, may_be_empty: bool = False) -> str:
        return self.as_text(self.take(column), column, may_be_empty=may_be_empty)

    def as_text(self, value: Any, column: str, *, may_be_empty: bool = False) -> str:
        if isinstance(value, float):
            value = None if math.isnan(value) else int(value) if value.is_integer() else value
        if isinstance(value, bool | list | dict):
            value = json.dumps(value, ensure_ascii=False, default=str)
        text = "" if value is None else str(value)
        if not may_be_empty and not text.strip():
            raise self.error(f'column "{column}" is empty. Fill it in, or name another column in columns.')
        return self.whole(text)

    def fill(self, template: str, known: Mapping[str, str], field: str, *, may_be_constant: bool = False) -> str:
        """Fills a template's placeholders from `known`, or else from the record's columns.

        The template is filled in one pass, so a value is never searched for placeholders.
        """
        filled = []

        def replace(match: re.Match[str]) -> str:
            if not match[2]:
                return match[0]
            if match[2] in known:
                filled.append(known[match[2]])
            elif column := self.named(match[2]):
                filled.append(self.text(column, may_be_empty=True))
            elif _LOOKS_MEANT.match(template, match.start()):
                raise self.error(f"{field} has {match[0]}, which is not a column. {self.listing}")
            else:
                return match[0]
            return filled[-1]

        text = _PLACEHOLDER.sub(replace, template)
        if not may_be_constant and not any(value.strip() for value in filled):
            raise self.error(f"{field} names no {{column}} that has a value in this row. {self.listing}")
        return text

    def whole(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self.error("the text has half of a character (a lone surrogate).") from None
        return text

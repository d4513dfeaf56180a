"""Finding columns by name, and reading their values as text or messages."""

import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rljob_api import InputError
from rljob_api.inputs import Columns, Data
from rljob_trainer.types import Messages

# The second group of names is tried only when no column has one of the first.
USUAL_NAMES = {
    "prompt": (("prompt", "question", "problem", "query", "instruction", "input"), ("messages", "context", "text")),
    "answer": (("answer", "solution", "ground_truth", "final_answer", "expected_answer"), ("target", "label")),
    "chosen": (("chosen", "preferred", "response_chosen", "chosen_response"), ()),
    "rejected": (("rejected", "dispreferred", "response_rejected", "rejected_response"), ()),
}
_ROLES = {"human": "user", "gpt": "assistant"}
_PLACEHOLDER = re.compile(r"(\\[A-Za-z]+(?:\{[^{}]*\})+)|\{([^{}\n]+)\}")  # the first group is LaTeX's \boxed{answer}
_LOOKS_MEANT = re.compile(r"(?<![{$\\])\{[A-Za-z_]\w*\}")


def wanted_names(columns: Columns, data: Data | None) -> set[str]:
    usual = [name for groups in USUAL_NAMES.values() for group in groups for name in group]
    in_template = [name for _, name in _PLACEHOLDER.findall(data and data.prompt_template or "") if name]
    return {name.strip().casefold() for name in (*usual, *columns.to_json().values(), *in_template)}


@lru_cache(maxsize=1024)
def _matching(present: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    wanted = {name.strip().casefold() for name in names}
    return [column for column in present if {column.casefold(), column.casefold().replace(" ", "_")} & wanted]


class Cells:
    """One record's values."""

    def __init__(self, where: str, values: dict[str, Any], columns: Columns) -> None:
        self.where = where
        self.values = values
        self._columns = columns
        self._present = tuple(values)

    def error(self, what: str) -> InputError:
        return InputError(f"{self.where}: {what}")

    def named(self, name: str) -> str | None:
        """The column with this name in any letter case. A dot leads into a nested object."""
        if name in self.values:
            return name
        if found := _matching(self._present, (name,)):
            return found[0]
        return name if self[name] is not None else None

    def find(self, role: str) -> str | None:
        if name := getattr(self._columns, role):
            if column := self.named(name):
                return column
            raise self.error(f'there is no column "{name}". {self.listing}')
        for names in USUAL_NAMES[role]:
            found = _matching(self._present, names)
            if len(found) > 1:
                raise self.error(f'"{found[0]}" and "{found[1]}" could both be the {role}. Name one in columns.{role}.')
            if found:
                return found[0]
        return self.named("reward_model.ground_truth") if role == "answer" else None  # verl's layout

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
        value: Any = self.values
        for part in column.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def text(self, column: str, *, may_be_empty: bool = False) -> str:
        value = self[column]
        if isinstance(value, float):
            value = None if math.isnan(value) else int(value) if value.is_integer() else value
        if isinstance(value, bool | list | dict):
            value = json.dumps(value, ensure_ascii=False, default=str)
        text = "" if value is None else str(value)
        if not may_be_empty and not text.strip():
            raise self.error(f'column "{column}" is empty. Fill it in, or name another column in columns.')
        return self._whole(text)

    def messages(self, value: Any, column: str) -> Messages:
        messages = []
        for message in value if isinstance(value, list) else [value]:
            fields = message if isinstance(message, dict) else {}
            role = fields.get("role", fields.get("from"))
            content = fields.get("content", fields.get("value"))
            if isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in content):
                content = "".join(str(part.get("text", "")) for part in content)
            if not isinstance(role, str) or not isinstance(content, str):
                raise self.error(f'column "{column}" must be text, or messages that each have a role and text content.')
            others = {k: v for k, v in fields.items() if k not in ("from", "value") and v is not None}
            messages.append(others | {"role": _ROLES.get(role.lower(), role.lower()), "content": self._whole(content)})
        if not messages:
            raise self.error(f'column "{column}" has no messages.')
        return messages

    def fill(self, template: str, prompt: str | None) -> str:
        """`{prompt}` stands for the prompt column, whatever the file calls it."""
        filled = []

        def replace(match: re.Match[str]) -> str:
            if not match[2]:
                return match[0]
            if match[2] == "prompt" and prompt is not None:
                filled.append(prompt)
            elif column := self.named(match[2]):
                filled.append(self.text(column, may_be_empty=True))
            elif _LOOKS_MEANT.match(template, match.start()):
                raise self.error(f"data.promptTemplate has {match[0]}, which is not a column. {self.listing}")
            else:
                return match[0]
            return filled[-1]

        text = _PLACEHOLDER.sub(replace, template)
        if not any(value.strip() for value in filled):
            raise self.error(f"data.promptTemplate names no {{column}} that has a value in this row. {self.listing}")
        return text

    def _whole(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self.error("the text has half of a character (a lone surrogate).") from None
        return text

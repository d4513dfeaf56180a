"""From records to prompts with answers, and to preference pairs."""

import re
from collections.abc import Iterator
from itertools import chain, combinations, islice

from rljob_api import InputError
from rljob_api.inputs import Data, Source
from rljob_api.redact import redact
from rljob_trainer.data.columns import Cells, wanted_names
from rljob_trainer.data.records import read_records
from rljob_trainer.types import Messages, Preference, Row

_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # hh-rlhf's transcripts


def read_cells(source: Source, data: Data | None = None) -> Iterator[Cells]:
    assert source.uri, "a ConfigMap is given as a path by now"
    records = islice(read_records(source.uri, wanted_names(source.columns, data)), source.limit)
    if (first := next(records, None)) is None:
        raise InputError(f"{redact(source.uri)} has no rows.")
    return (Cells(where, values, source.columns) for where, values in chain([first], records))


def holds_preferences(cells: Cells) -> bool:
    return bool(cells.find("chosen") or cells.find("rejected") or isinstance(cells["completions"], list))


def to_row(cells: Cells, data: Data | None, *, needs_answer: bool) -> Row:
    prompt, conversational = _prompt(cells, data)
    if prompt[-1]["role"] == "assistant":
        raise cells.error("the prompt ends with the assistant's turn. Move that into a column for the answer.")
    answer = None
    if needs_answer:
        column = cells.require("answer")
        if isinstance(cells[column], list | dict):
            raise cells.error(f'column "{column}" must hold one answer, as text or a number.')
        answer = cells.text(column).strip()
    return Row(cells.where, _with_system(prompt, data), answer, conversational, cells.values)


def to_preferences(cells: Cells, data: Data | None) -> list[Preference]:
    if isinstance(cells["completions"], list) and not cells.find("chosen"):
        return _ranked(cells, data)
    chosen, rejected = (_reply(cells, cells.require(role)) for role in ("chosen", "rejected"))
    prompt: Messages = []
    if chosen[0]["role"] == rejected[0]["role"] == "assistant":
        prompt = _prompt(cells, data)[0]
    elif chosen[0] != rejected[0]:
        raise cells.error("chosen and rejected are conversations that do not start with the same message.")
    while min(len(chosen), len(rejected)) > 1 and chosen[0] == rejected[0]:
        prompt = [*prompt, chosen[0]]
        chosen = chosen[1:]
        rejected = rejected[1:]
    return [Preference(cells.where, _with_system(prompt, data), chosen, rejected)]


def _ranked(cells: Cells, data: Data | None) -> list[Preference]:
    """NeMo-RL's layout: the lower rank wins, and a tie makes no pair."""
    prompt = _with_system(_prompt(cells, data)[0], data)
    ranked = []
    for entry in cells["completions"]:
        if not isinstance(entry, dict) or type(entry.get("rank")) not in (int, float):
            raise cells.error('each of "completions" needs a number as its "rank", and a "completion".')
        reply = entry.get("completion")
        reply = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        ranked.append((entry["rank"], cells.messages(reply, "completions")))
    ranked.sort(key=lambda entry: entry[0])
    return [Preference(cells.where, prompt, a, b) for (best, a), (worse, b) in combinations(ranked, 2) if best < worse]


def _prompt(cells: Cells, data: Data | None) -> tuple[Messages, bool]:
    template = data.prompt_template if data else None
    if template and "{prompt}" not in template:
        return [{"role": "user", "content": cells.fill(template, None)}], False
    column = cells.require("prompt")
    conversational = isinstance(cells[column], list | dict)
    if conversational:
        messages = cells.messages(cells[column], column)
    else:
        messages = [{"role": "user", "content": cells.text(column)}]
    if template:
        messages[-1]["content"] = cells.fill(template, messages[-1]["content"])
    return messages, conversational


def _reply(cells: Cells, column: str) -> Messages:
    if isinstance(cells[column], list | dict):
        return cells.messages(cells[column], column)
    text = cells.text(column)
    before, *turns = _TURN.split(text)
    if not before and turns[0] == "Human" and "Assistant" in turns[::2]:
        spoken = zip(turns[::2], turns[1::2], strict=True)
        return cells.messages([{"role": who, "content": what.strip()} for who, what in spoken], column)
    return [{"role": "assistant", "content": text}]


def _with_system(prompt: Messages, data: Data | None) -> Messages:
    if data and data.system_prompt and not (prompt and prompt[0]["role"] == "system"):
        return [{"role": "system", "content": data.system_prompt}, *prompt]
    return prompt

"""Reads records as prompts with answers, or as preference pairs."""

import ast
import json
import logging
import re
from collections.abc import Iterator
from itertools import chain, combinations, islice
from typing import Any

from rljob_api import InputError
from rljob_api.base import Json
from rljob_api.inputs import Data, Source
from rljob_api.redact import redact
from rljob_trainer.base.types import Messages, Preference, Row
from rljob_trainer.data.columns import ALIAS_COLUMNS, Record, matching, wanted_names
from rljob_trainer.data.messages import QUOTED, messages_in, read_messages, spelled_in, tools_of, with_images
from rljob_trainer.data.records import OnTotals, read_records

log = logging.getLogger(__name__)

_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # _TURN matches the start of a turn in an hh-rlhf transcript.
_QUOTED_LIST = re.compile(rf"\[\s*+(?:(?:{QUOTED.pattern})[\s,]*+)++\]")


def _warn_of_totals(where: str) -> None:
    log.warning("%s was left out, because it looks like the table's totals. If it is data, move it up.", where)


def read_with_columns(
    source: Source, data: Data | None = None, on_totals: OnTotals = _warn_of_totals
) -> Iterator[Record]:
    """Returns a source's records, up to its `limit`.

    A table's final totals row is left out and reported to `on_totals`, which by default logs a warning.
    """
    if source.seeds:
        seeds = range(source.seeds.first, source.seeds.first + source.seeds.count)[: source.limit]
        return (Record(f"seed {seed}", {"seed": seed}, source.columns) for seed in seeds)
    assert source.uri, "a ConfigMap is given as a path by now"
    records = islice(read_records(source.uri, wanted_names(source.columns, data), on_totals), source.limit)
    if (first := next(records, None)) is None:
        raise InputError(f"{redact(source.uri)} has no rows.")
    return (Record(where, values, source.columns, is_padded) for where, values, is_padded in chain([first], records))


def holds_preferences(record: Record) -> bool:
    return bool(record.find("chosen") or record.find("rejected") or isinstance(record["completions"], list))


def to_row(record: Record, data: Data | None, *, needs_answer: bool, needs_prompt: bool = True) -> Row:
    """Reads a record as a prompt with its answer.

    If `needs_prompt` is false, a record without a prompt gets a user message that its environment can add to.
    """
    template = (data and data.prompt_template) or ""
    if needs_prompt or "{prompt}" in template or (not template and (_alpaca(record) or record.find("prompt"))):
        prompt, conversational = prompt_of(record, data)
    else:
        text = record.fill(template, {}, "data.promptTemplate", may_be_constant=True)
        prompt, conversational = [{"role": "user", "content": text}], False
    if prompt[-1]["role"] == "assistant":
        raise record.error("the prompt ends with the assistant's turn. Move that into a column for the answer.")
    answer = answer_of(record) if needs_answer else None
    messages = completed(prompt, record, data)
    return Row(record.where, messages, answer, conversational, record.values, gold_of(record), tools_of(record))


def answer_of(record: Record) -> str | list[str]:
    """Returns a record's answer, or a list of answers that are each correct, as question-answering sets have."""
    column = record.require("answer")
    value = record.take(column)
    if isinstance(value, str) and re.match(r"""\[\s*["']""", value) and matching((column,), ALIAS_COLUMNS):
        value = listed_in(value)
        if not value:
            raise record.error(f'column "{column}" starts like a list, and is none. Write it as ["one", "another"].')
    if isinstance(value, dict):
        value = _aliases_in(value) or value
    if not isinstance(value, list | dict):
        return record.text(column).strip()
    is_flat = isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)
    # A list of numbers is more likely one answer than several, so no single number from the list may count as correct.
    if not is_flat or (len(value) > 1 and not any(isinstance(item, str) for item in value)):
        raise record.error(f'column "{column}" must hold one answer, or a list of texts that are each right.')
    aliases = [text for item in value if (text := record.as_text(item, column, may_be_empty=True).strip())]
    return list(dict.fromkeys(aliases)) or record.as_text(None, column)


def listed_in(text: str) -> list[str] | None:
    """Parses a list of quoted texts as JSON, Python or numpy prints it. Returns None for any other text."""
    if not _QUOTED_LIST.fullmatch(text):
        return None
    try:
        return [(json.loads if item[0] == '"' else ast.literal_eval)(item) for item in QUOTED.findall(text)]
    except (ValueError, SyntaxError):
        return None


def gold_of(record: Record) -> Any:
    """Returns the raw value of the answer column, or None if that column is missing or ambiguous.

    Neither case is an error here, because a job's rewards may need no answer.
    """
    try:
        column = record.find("answer")
    except InputError:
        return None
    return record.take(column) if column else None


def to_preferences(record: Record, data: Data | None) -> list[Preference]:
    record.assume("tools")
    if isinstance(record["completions"], list) and not record.find("chosen"):
        return _ranked(record, data)
    chosen, rejected = (reply_of(record, record.require(role)) for role in ("chosen", "rejected"))
    are_replies = chosen[0]["role"] == rejected[0]["role"] == "assistant"
    prompt = prompt_of(record, data)[0] if are_replies else []
    if not are_replies and chosen[0] != rejected[0]:
        raise record.error("chosen and rejected are conversations that do not start with the same message.")
    while min(len(chosen), len(rejected)) > 1 and chosen[0] == rejected[0]:
        prompt = [*prompt, chosen[0]]
        chosen = chosen[1:]
        rejected = rejected[1:]
    if not are_replies and data and data.prompt_template:
        if not prompt or prompt[-1]["role"] != "user":
            raise record.error("data.promptTemplate makes a user's message, and the two sides do not part after one.")
        prompt = _with_template(prompt, data.prompt_template, record)
    return [Preference(record.where, completed(prompt, record, data), chosen, rejected, tools_of(record))]


def _ranked(record: Record, data: Data | None) -> list[Preference]:
    """Returns the pairs in NeMo-RL's ranked completions. The lower rank is chosen, and a tie makes no pair."""
    prompt = completed(prompt_of(record, data)[0], record, data)
    ranked = []
    for entry in record["completions"]:
        if not isinstance(entry, dict) or type(entry.get("rank")) not in (int, float):
            raise record.error('each of "completions" needs a number as its "rank", and a "completion".')
        reply = entry.get("completion")
        reply = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        ranked.append((entry["rank"], read_messages(reply, record, "completions")))
    ranked.sort(key=lambda entry: entry[0])
    pairs = [(a, b) for (best, a), (worse, b) in combinations(ranked, 2) if best < worse]
    return [Preference(record.where, prompt, a, b, tools_of(record)) for a, b in pairs]


def prompt_of(record: Record, data: Data | None) -> tuple[Messages, bool]:
    """Returns a record's prompt as messages, and whether the file held messages rather than text."""
    template = data.prompt_template if data else None
    if template and "{prompt}" not in template:
        return [{"role": "user", "content": record.fill(template, {}, "data.promptTemplate")}], False
    if not (text := _alpaca(record)):
        column = record.require("prompt")
        messages = messages_in(record, column) or _transcript(record, column, is_prompt=True)
        text = "" if messages else record.text(column)
    if text:
        messages = [*_history(record), {"role": "user", "content": text}]
    assert messages
    return _with_template(messages, template, record) if template else messages, not text


def _with_template(prompt: Messages, template: str, record: Record) -> Messages:
    """Applies the prompt template to the last message, whose text replaces the template's {prompt}."""
    *earlier, last = prompt
    return [*earlier, last | {"content": record.fill(template, {"prompt": last["content"]}, "data.promptTemplate")}]


def reply_of(record: Record, column: str) -> Messages:
    if messages := messages_in(record, column) or _transcript(record, column, is_prompt=False):
        return messages
    text = record.text(column)
    if text[0] == " " and any(str(value).rstrip().endswith("\n\nAssistant:") for value in record.values.values()):
        text = text.lstrip()  # The leading space belongs to the hh-rlhf transcript that the reply continues.
    return [{"role": "assistant", "content": text}]


def _transcript(record: Record, column: str, *, is_prompt: bool) -> Messages | None:
    """Returns the messages of an hh-rlhf transcript, or None for other text. A prompt must end with "Assistant:"."""
    text = record[column]
    if not isinstance(text, str) or not text.lstrip().startswith("Human:"):
        return None
    _, *turns = _TURN.split(text.rstrip())
    if "Assistant" not in turns[::2] or (is_prompt and turns[-2:] != ["Assistant", ""]):
        return None
    spoken = [{"role": who, "content": what.strip()} for who, what in zip(turns[::2], turns[1::2], strict=True)]
    return read_messages(spoken[:-1] if is_prompt else spoken, record, column)


def _alpaca(record: Record) -> str:
    """Returns Alpaca's instruction joined with its input.

    The result is empty if the record lacks either column, or if `columns` names a prompt.
    """
    present = tuple(record.values)
    found = matching(present, ("instruction",)) + matching(present, ("input",))
    if len(found) != 2 or record.names("prompt"):
        return ""
    return "\n\n".join(filter(str.strip, [record.text(found[0]), record.text(found[1], may_be_empty=True)]))


def _history(record: Record) -> Messages:
    """Returns the questions and answers in Alpaca's `history` column as messages. Other content is ignored."""
    if not (found := matching(tuple(record.values), ("history",))):
        return []
    history = record[found[0]]
    if isinstance(history, str) and re.match(r"\[\s*[\[(\]]", history):
        history = spelled_in(history, record, f'column "{found[0]}"')
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return []
    record.take(found[0])
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in history)
    return [{"role": role, "content": record.as_text(text, found[0])} for turn in turns for role, text in turn]


def completed(prompt: Messages, record: Record, data: Data | None) -> Messages:
    """Returns messages with the record's images, and with a system message if there is one for the record."""
    prompt = with_images(prompt, record)
    column = record.given("system")
    own = record.text(column, may_be_empty=True) if column else ""
    system = own if own.strip() else data and data.system_prompt
    if system and not (prompt and prompt[0]["role"] == "system"):
        return [{"role": "system", "content": system}, *prompt]
    return prompt


def _aliases_in(value: Json) -> list[Any]:
    """Returns the answers under SQuAD's "text", TriviaQA's "value" and "aliases", and verl's "target"."""
    found = (value[key] for key in ("value", "text", "aliases", "target") if key in value)
    return [alias for each in found for alias in (each if isinstance(each, list) else [each])]

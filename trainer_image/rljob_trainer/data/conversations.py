"""From records to conversations that SFT learns: messages, ShareGPT, Alpaca, or a prompt and its completion."""

import json
from dataclasses import dataclass
from typing import Any

from rljob_api.base import Json
from rljob_api.inputs import Data
from rljob_trainer.data.columns import Cells
from rljob_trainer.data.rows import answer_of, gold_of, prompt_of, reply_of, tools_of, with_system, without_nulls
from rljob_trainer.types import Messages, Row

WHOLE_COLUMNS = ("messages", "conversations", "conversation")
MARKS = ("train", "training", "trainable", "loss")  # of a turn. Where any is true, a turn without one is not learned
_SHAREGPT_ROLES = {"observation": "tool", "function_response": "tool", "chatgpt": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Conversation:
    """A data row for SFT."""

    messages: Messages
    trained: list[int]  # the places of the turns that are learned. A row may mark none
    tools: list[Json] | None
    conversational: bool  # whether the file held messages rather than text

    def as_row(self, cells: Cells, *, needs_answer: bool) -> Row:
        """To answer its last learned turn anew. Without a column for the answer, that turn is it."""
        last = self.trained[-1]
        gold = gold_of(cells)
        if gold is None:
            gold = answer = self.messages[last]["content"].strip()
        else:
            answer = answer_of(cells) if needs_answer else None
        prompt = self.messages[:last]
        return Row(
            cells.where, prompt, answer if needs_answer else None, self.conversational, cells.values, gold, self.tools
        )


def to_conversation(cells: Cells, data: Data | None) -> Conversation:
    cells.assume("system", "tools")
    given, conversational = _given(cells, data)
    reply = _completion(cells, given)
    messages = [_for_template(message, cells) for message in with_system(given + reply, cells, data)]
    first = len(messages) - len(reply) if reply else 0
    turns = [place for place in range(first, len(messages)) if messages[place]["role"] == "assistant"]
    if not turns or not turns[0]:
        raise cells.error("the conversation needs an assistant's turn to learn, after a prompt.")
    return Conversation(messages, _marked(turns, messages, cells), tools_of(cells), conversational)


def _given(cells: Cells, data: Data | None) -> tuple[Messages, bool]:
    """All but a completion that has a column of its own."""
    template = data.prompt_template if data else None
    whole = (
        cells.require("prompt") if cells.names("prompt") else next(filter(None, map(cells.named, WHOLE_COLUMNS)), None)
    )
    listed = whole and _as_list(cells, whole)
    if whole and listed:
        messages = cells.messages(listed, whole)
        if template and messages[-1]["role"] != "user":
            raise cells.error("data.promptTemplate makes a prompt, and this row is a whole conversation. Remove it.")
        if not template:
            return messages, True
    instruction, extra = cells.named("instruction"), cells.named("input")
    if instruction and extra and not whole and (not template or "{prompt}" in template):  # Alpaca
        text = "\n\n".join(filter(str.strip, [cells.text(instruction), cells.text(extra, may_be_empty=True)]))
        content = cells.fill(template, {"prompt": text}, "data.promptTemplate") if template else text
        return [{"role": "user", "content": content}], False
    return prompt_of(cells, data)


def _as_list(cells: Cells, column: str) -> list[Any] | None:
    """A CSV file holds messages as JSON."""
    value = cells[column]
    if isinstance(value, str) and "".join(value[:20].split()).startswith("[{"):
        value = _parsed(value, cells, f'column "{column}"')
    return value if isinstance(value, list) else None


def _completion(cells: Cells, given: Messages) -> Messages:
    """Empty if the given messages hold what is to be learned."""
    is_whole = given[-1]["role"] != "user" or any(message["role"] == "assistant" for message in given)
    column = cells.find("completion") if cells.names("completion") or given[-1]["role"] != "assistant" else None
    if column:
        return reply_of(cells, column)
    if given[-1]["role"] == "user" and cells.find("answer"):
        answer = answer_of(cells)
        return [{"role": "assistant", "content": answer if isinstance(answer, str) else answer[0]}]
    return [] if is_whole else reply_of(cells, cells.require("completion"))


def _for_template(message: Json, cells: Cells) -> Json:
    """With ShareGPT's roles renamed, and each call's arguments as an object, which a template would else quote."""
    if message["role"] == "function_call":
        called = _parsed(message["content"], cells, "a function_call")
        listed = called if isinstance(called, list) else [called]
        message = message | {"role": "assistant", "content": "", "tool_calls": listed}
    renamed = message | {"role": _SHAREGPT_ROLES.get(message["role"], message["role"])}
    calls = renamed.pop("tool_calls", None)
    if calls and not isinstance(calls, list):
        raise cells.error('"tool_calls" must be a list.')
    return renamed | {"tool_calls": [_call(call, cells) for call in calls]} if calls else renamed


def _call(call: Any, cells: Cells) -> Json:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise cells.error("a tool call needs a name and arguments.")
    arguments = function.get("arguments") or {}
    arguments = (
        _parsed(arguments, cells, "a call's arguments") if isinstance(arguments, str) else without_nulls(arguments)
    )
    identified = {"id": call["id"]} if call.get("id") else {}
    return identified | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _marked(turns: list[int], messages: Messages, cells: Cells) -> list[int]:
    """OpenAI's `weight` is 1 unless it says otherwise."""
    marks = {place: next((messages[place][key] for key in MARKS if key in messages[place]), None) for place in turns}
    weights = {place: messages[place].get("weight", 1) for place in turns}
    if any(mark not in (None, 0, 1) for mark in (*marks.values(), *weights.values())):
        raise cells.error(f"a turn's weight must be 0 or 1, and its {', '.join(MARKS)} true or false.")
    by_default = not any(marks.values())
    return [place for place in turns if weights[place] and (by_default if marks[place] is None else marks[place])]


def _parsed(text: str, cells: Cells, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise cells.error(f"{what} is not valid JSON: {error}.") from None

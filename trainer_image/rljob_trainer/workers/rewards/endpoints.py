"""Implements the kinds of reward that ask a server: `judge` and `http`."""

import json
from collections.abc import Sequence
from typing import Any

from yarl import URL

from rljob_api import InputError
from rljob_api.base import Json
from rljob_api.inputs import Columns
from rljob_api.rewards import Http, Judge
from rljob_trainer.base.images import with_placeholders
from rljob_trainer.data.columns import Record, placeholders
from rljob_trainer.workers.errors import CompletionBug, ScoringError, UserCodeBug
from rljob_trainer.workers.rewards.base import Loaded, RewardFn, RewardInput, TermScore, as_values
from rljob_trainer.workers.rewards.client import Client
from rljob_trainer.workers.rewards.functions import score_each
from rljob_trainer.workers.rewards.judging import RESPONSE_FORMAT, asking_for_json, contained, read_verdict

MIN_TOKENS_FOR_JSON = 256  # A judge with fewer tokens than this has no room to give a reason before its score.


class HttpReward(RewardFn):
    """Scores a whole group with one request to the user's server."""

    compares = True

    def __init__(self, config: Http) -> None:
        self._client = Client(config.url, config)

    async def start(self) -> Loaded:
        await self._client.start()
        return Loaded()

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        reply = await self._client.post(group.trl_keywords())
        try:
            return list(map(TermScore, as_values(reply, len(group.texts))))
        except (ValueError, OverflowError) as error:
            raise UserCodeBug(self._client.shown(f"it returned what is no number: {error}")) from None

    async def close(self) -> None:
        await self._client.close()


class JudgeReward(RewardFn):
    """Asks a judge model about each completion. Equal completions of a group share one request."""

    def __init__(self, config: Judge) -> None:
        try:
            base = URL(config.url)
        except ValueError as error:
            raise InputError(f"judge.url is not an address: {error}.") from None
        path = base.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._config = config
        self._client = Client(str(base.with_path(path).with_query(base.query)), config)
        self._defaults = _default_fields(config.parameters or {})

    async def start(self) -> Loaded:
        await self._client.start()
        return Loaded(frozenset(placeholders(self._config.prompt)))

    async def score(self, group: RewardInput) -> Sequence[TermScore]:
        return await score_each(group.texts, lambda text: self._ask(self._question(group, text)))

    async def close(self) -> None:
        await self._client.close()

    def _question(self, group: RewardInput, completion: str) -> str:
        row = group.row
        template = self._config.prompt
        known = {"completion": contained(completion, template), "prompt": with_placeholders(row.prompt_text)}
        if row.gold is not None:
            known["answer"] = row.gold if isinstance(row.gold, str) else json.dumps(row.gold, ensure_ascii=False)
        try:
            return Record(row.where, row.columns, Columns()).fill(template, known, "judge.prompt", may_be_constant=True)
        except InputError as error:
            raise UserCodeBug(str(error).removeprefix(f"{row.where}: ")) from None

    async def _post(self, question: str) -> Any:
        """Sends a question to the judge, and asks again with fewer default fields while the server refuses them.

        Later requests use the fields that the server has accepted.
        """
        config = self._config
        refusals = []
        for defaults in self._defaults:
            content = asking_for_json(question, config.max_score) if "response_format" in defaults else question
            request = {"model": config.model, "messages": [{"role": "user", "content": content}]}
            try:
                reply = await self._client.post(defaults | (config.parameters or {}) | request)
            except CompletionBug as refusal:
                refusals.append(refusal)
            else:
                self._defaults = [defaults]
                return reply
        raise refusals[-1]

    async def _ask(self, question: str) -> float:
        reply = await self._post(question)
        try:
            choice = reply["choices"][0]
            text = str(choice["message"]["content"] or "")
        except (LookupError, TypeError):
            raise ScoringError(self._client.shown(f"the reply is no chat completion: {json.dumps(reply)}")) from None
        try:
            return read_verdict(text, self._config.max_score, is_cut=choice.get("finish_reason") == "length")
        except ValueError as fault:
            raise CompletionBug(f"the judge's reply {fault}: {self._client.shown(text)[-300:]!r}") from None


def _default_fields(parameters: Json) -> list[Json]:
    """Returns the sets of fields to add to the user's parameters, in the order in which to try them."""
    limit = parameters.get("max_completion_tokens") or parameters.get("max_tokens")
    is_short = isinstance(limit, int) and limit < MIN_TOKENS_FOR_JSON
    has_own_form = parameters.keys() & {"response_format", "structured_outputs", "stop"}
    formats: list[Json] = [{}] if is_short or has_own_form else [{"response_format": RESPONSE_FORMAT}, {}]
    temperatures: list[Json] = [{}] if "temperature" in parameters else [{"temperature": 0}, {}]
    return [temperature | form for temperature in temperatures for form in formats]

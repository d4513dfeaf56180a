"""The kinds of reward that ask a server: `judge` and `http`."""

import asyncio
import json
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

import aiohttp
from yarl import URL

from rljob_api import InputError
from rljob_api.base import Json
from rljob_api.inputs import Columns
from rljob_api.redact import redact
from rljob_api.rewards import Endpoint, Http, Judge
from rljob_trainer.data.columns import Cells, placeholders
from rljob_trainer.rewards.base import Loaded, RewardFn, RewardInput, TermScore, as_values
from rljob_trainer.rewards.errors import CompletionBug, Outage, RewardBug, RewardError, RewardTimeout, brief
from rljob_trainer.rewards.functions import score_each
from rljob_trainer.rewards.judging import contained, read_verdict

MAX_REPLY_BYTES = 2**24
MAX_WAITS = 10  # for Retry-After, in one call
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
_OF_THIS_REQUEST = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)


class Client:
    """POSTs JSON to one address. When the server asks one call to wait, no other is sent before that time either."""

    def __init__(self, url: str, config: Endpoint) -> None:
        self._url = url
        self._config = config
        self._key = os.environ.get(config.api_key_env, "").strip() if config.api_key_env else ""
        self._slots = asyncio.Semaphore(config.concurrency)
        self._not_before = 0.0  # on the monotonic clock
        self._session: aiohttp.ClientSession | None = None

    async def start(self) -> None:
        if (name := self._config.api_key_env) and not self._key:
            raise InputError(f"apiKeyEnv names {name}, which is not set. In a cluster, set it in trainer.template.")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # vLLM closes idle connections after 5 s
            timeout=aiohttp.ClientTimeout(total=None),
            json_serialize=lambda body: json.dumps(body, default=str),
            trust_env=True,
        )

    async def post(self, body: Json) -> Any:
        """The reply's JSON. The time does not run while the call waits for its turn."""
        seconds = self._config.timeout_seconds
        async with self._slots:
            try:
                async with asyncio.timeout(seconds):
                    status, content = await self._patiently(body, time.monotonic() + seconds)
            except TimeoutError:
                raise RewardTimeout.after(seconds) from None
            except (aiohttp.ClientError, ValueError) as error:
                raise Outage(self.shown(f"{self._url} cannot be reached: {error}")) from None
        with suppress(ValueError, RecursionError):
            if status == HTTPStatus.OK:
                return json.loads(content)
        what = "with no JSON" if status == HTTPStatus.OK else status
        raise _error_for(status)(self.shown(f"{self._url} answered {what}: {content.decode(errors='replace')}"))

    def shown(self, text: str) -> str:
        """A server's words, for a message. Some repeat the key that they refuse."""
        return brief(redact(" ".join((text.replace(self._key, "***") if self._key else text).split())))

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _patiently(self, body: Json, deadline: float) -> tuple[int, bytes]:
        assert self._session, "it has been started"
        for _ in range(MAX_WAITS):
            while (wait := self._not_before - time.monotonic()) > 0:
                if self._not_before > deadline:
                    raise Outage(f"the server asks for a pause of {wait:.0f} s, which is beyond timeoutSeconds")
                await asyncio.sleep(wait)
            # A redirect could take the key to another server.
            async with self._session.post(self._url, json=body, allow_redirects=False) as reply:
                content = await _read(reply)
            pause = None if reply.ok else retry_after(reply.headers.get("Retry-After", ""), time.time())
            if pause is None:
                break
            self._not_before = max(self._not_before, time.monotonic() + pause)
        return reply.status, content


class HttpReward(RewardFn):
    """One call scores a group."""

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
            raise RewardBug(self._client.shown(f"it returned what is no number: {error}")) from None

    async def close(self) -> None:
        await self._client.close()


class JudgeReward(RewardFn):
    """One call scores a completion. Equal completions of a group are asked about once."""

    def __init__(self, config: Judge) -> None:
        try:
            base = URL(config.url)
        except ValueError as error:
            raise InputError(f"judge.url is not an address: {error}.") from None
        path = base.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._config = config
        self._client = Client(str(base.with_path(path).with_query(base.query)), config)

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
        known = {"completion": contained(completion, template), "prompt": row.prompt_text}
        if row.gold is not None:
            known["answer"] = row.gold if isinstance(row.gold, str) else json.dumps(row.gold, ensure_ascii=False)
        try:
            return Cells(row.where, row.columns, Columns()).fill(template, known, "judge.prompt", may_be_constant=True)
        except InputError as error:
            raise RewardBug(str(error).removeprefix(f"{row.where}: ")) from None

    async def _ask(self, question: str) -> float:
        config = self._config
        request = {"model": config.model, "messages": [{"role": "user", "content": question}]}
        reply = await self._client.post({"temperature": 0, **(config.parameters or {}), **request})
        try:
            choice = reply["choices"][0]
            text = str(choice["message"]["content"] or "")
        except (LookupError, TypeError):
            raise RewardError(self._client.shown(f"the reply is no chat completion: {json.dumps(reply)}")) from None
        is_cut = choice.get("finish_reason") == "length"
        verdict = read_verdict(text, config.max_score, is_cut=is_cut)
        if verdict is None:
            fault = "was cut off" if is_cut else f"has no score from 0 to maxScore ({config.max_score:g})"
            raise CompletionBug(f"the judge's reply {fault}: {self._client.shown(text)[-300:]!r}")
        return verdict


def retry_after(header: str, now: float) -> float | None:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - now
        except ValueError:
            return None
    return max(seconds, 0) if math.isfinite(seconds) else None


def _error_for(status: int) -> type[RewardError]:
    """A server answers 500 when its own code raises, which a completion may cause. Above that, it is out of service."""
    if status in _PASSING or status > HTTPStatus.INTERNAL_SERVER_ERROR:
        return Outage
    if status in (HTTPStatus.OK, HTTPStatus.INTERNAL_SERVER_ERROR):
        return RewardError
    return CompletionBug if status in _OF_THIS_REQUEST else RewardBug


async def _read(reply: aiohttp.ClientResponse) -> bytes:
    try:
        await reply.content.readexactly(MAX_REPLY_BYTES + 1)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
    raise RewardError(f"the reply has more than {MAX_REPLY_BYTES:,} bytes")

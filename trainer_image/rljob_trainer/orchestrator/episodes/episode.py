"""Runs the orchestrator's side of one episode, by sampling the replies that the worker asks for, within the limits."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from rljob_api import InputError, Spec
from rljob_api.environment import ENVIRONMENT, Environment
from rljob_api.redact import redact
from rljob_trainer.base.images import Image, used_by
from rljob_trainer.base.types import Messages, Prompt, Transcript
from rljob_trainer.inference.engine import Engine, Request
from rljob_trainer.orchestrator.episodes.base import Sampling
from rljob_trainer.orchestrator.episodes.shown_images import ShownImages
from rljob_trainer.text.history import History, NextPrompt
from rljob_trainer.text.renderer import CHARACTERS_PER_TOKEN, Renderer
from rljob_trainer.text.tool_calls import Parsed, ToolCallParser, plain_message, reply_text
from rljob_trainer.workers.envs.protocol import (
    Ask,
    AtLimit,
    Channel,
    End,
    EpisodeTimeout,
    Failure,
    Queued,
    Reply,
    SandboxReady,
    Start,
    WantSandbox,
)
from rljob_trainer.workers.errors import ScoringError, UserCodeBug, brief
from rljob_trainer.workers.rewards.base import EpisodeOutcome
from rljob_trainer.workers.sandboxes.pool import Lease


@dataclass(frozen=True)
class EpisodeRules:
    """Holds the settings that all episodes of one environment share."""

    settings: Environment
    renderer: Renderer
    max_tokens: int  # A conversation may grow to this many tokens.
    retries: int
    max_steps: int
    sets_with_own_rewards: frozenset[str]  # On these sets, a reward of the user's may read the environment's object.

    @classmethod
    def of(cls, spec: Spec, renderer: Renderer, name: str = ENVIRONMENT) -> "EpisodeRules":
        settings = spec.named_environments[name]
        with_own_rewards = frozenset(
            dataset
            for dataset in spec.data.set_names
            if any(term.python or term.http for term in spec.terms_for(dataset).values())
        )
        max_tokens = spec.episode_tokens(renderer.max_length, settings)
        return cls(settings, renderer, max_tokens, spec.error_policy.retries, spec.max_steps, with_own_rewards)

    @cached_property
    def parser(self) -> ToolCallParser:
        """Returns the parser of tool calls.

        It is built lazily, because only a job with tools needs a template with tools.
        """
        return ToolCallParser(self.renderer)

    def start(self, prompt: Prompt) -> Start:
        row = prompt.row
        own_prompt = {"prompt": row.prompt if row.conversational else row.prompt_text} if row.prompt_text else {}
        wants_attributes = prompt.dataset in self.sets_with_own_rewards
        # A column named prompt is passed on as it is, unless it would then lack the row's images.
        keywords = row.keywords | own_prompt if prompt.images else own_prompt | row.keywords
        return Start(row=keywords, prompt=row.prompt, tools=row.tools, wants_attributes=wants_attributes)


@dataclass(frozen=True)
class _Admitted:
    """Holds a request for a reply that is within the episode's limits, with its prompt."""

    ask: Ask
    prompt: NextPrompt
    parser: ToolCallParser | None  # A turn has a parser only if its reply may call tools.


class Episode:
    """Runs one try of an episode. A ScoringError is the environment's failure, and any other error ends the attempt."""

    def __init__(
        self,
        rules: EpisodeRules,
        engine: Engine,
        sampling: Sampling,
        name: str,
        lease: Lease | None = None,
        images: Sequence[Image] = (),
    ) -> None:
        """Sets up an episode. `name` gives it other random seeds than the other episodes with the same `sampling`."""
        self.history = History(rules.renderer, rules.max_tokens)
        self.images = ShownImages(images)
        self.out_of_tokens = False
        self._rules = rules
        self._engine = engine
        self._lease = lease
        self._sampling = sampling
        self._seeds = random.Random(f"{sampling.seed}/{name}")
        self._turns_begun = 0
        self._messages: Messages = []
        self._opening = 0
        self._last_reply = ""
        # If the prompt of the last reply ended with an opening tag for thinking, `open_thinking` holds that tag.
        self.open_thinking = ""
        self._tool_calls = 0

    async def play(self, channel: Channel, start: Start) -> End:
        """Runs the episode to its end.

        If its sandbox was lost on the way, that is the episode's error, whatever the worker has made of the loss.
        """
        try:
            end = await self._play(channel, start)
        except ScoringError:
            await self._verify_sandbox()
            raise
        await self._verify_sandbox()
        return end

    async def _verify_sandbox(self) -> None:
        if self._lease:
            await self._lease.verify()

    async def _play(self, channel: Channel, start: Start) -> End:
        """Serves the worker until the episode ends.

        No request of the episode stays with the engine afterwards, because the engine may share its weights with the
        next update.
        """
        answering: set[asyncio.Task[None]] = set()
        try:
            await channel.send(start)
            try:
                end = await self._serve(channel, answering)
            except ScoringError:
                await asyncio.gather(*answering, return_exceptions=True)
                raise
            await asyncio.gather(*answering)
        finally:
            for task in answering:
                task.cancel()
        if self.history.turns:
            return end
        if self.out_of_tokens:
            raise UserCodeBug(f"its first prompt leaves no room in environment.maxTokens ({self._rules.max_tokens})")
        raise UserCodeBug("it ended without asking the model for a reply")

    def outcome(self, end: End) -> EpisodeOutcome:
        """Returns the episode as the rewards see it, with no message shortened."""
        prompt, following = self._messages[: self._opening], self._messages[self._opening :] + end.messages
        return EpisodeOutcome(prompt, following, end.reward, end.attributes, end.solved, end.results)

    def transcript(self, end: End | None) -> Transcript:
        """Returns the transcript. A message that the model never read is cut to about the length that it could read."""
        end = end or End()
        room = CHARACTERS_PER_TOKEN * self._rules.max_tokens
        unread = [each | {"content": _cut(each["content"], room // len(end.messages))} for each in end.messages]
        return Transcript(
            messages=self._messages + unread,
            opening=self._opening,
            last_reply=self._last_reply,
            tool_calls=self._tool_calls,
            tool_errors=min(end.tool_errors, self._tool_calls),
            tool_error_texts=list(map(brief, end.tool_error_texts)),
            tools_that_worked=end.tools_that_worked,
            tools_that_raised=end.tools_that_raised,
            omissions=sorted(self.history.omissions),
        )

    async def _serve(self, channel: Channel, answering: set[asyncio.Task[None]]) -> End:
        """Answers the worker until the episode ends.

        Waiting in a queue or for a reply does not count against the time limit.
        """
        allowed = self._rules.settings.timeout_seconds
        left = allowed
        is_queued = False
        receiving = asyncio.create_task(channel.receive())
        try:
            while True:
                since = time.monotonic()
                is_timed = not answering and not is_queued
                done, _ = await asyncio.wait(
                    {receiving, *answering}, timeout=left if is_timed else None, return_when=asyncio.FIRST_COMPLETED
                )
                left -= time.monotonic() - since if is_timed else 0
                if not done or left < 0:
                    raise EpisodeTimeout(f"it took longer than environment.timeoutSeconds ({allowed:g})")
                for task in answering & done:
                    answering.remove(task)
                    task.result()
                if receiving not in done:
                    continue
                match receiving.result():
                    case End() as end:
                        end.messages = await self.images.take_from(end.messages)
                        return end
                    case Failure() as failure:
                        error = failure.error()
                        raise error if isinstance(error, ScoringError) else UserCodeBug(str(error))
                    case Queued() as queued:
                        is_queued = queued.waits
                    case WantSandbox() as wanted:
                        answering.add(asyncio.create_task(self._give_sandbox(channel, wanted)))
                    case Ask() as ask:
                        ask.messages = await self.images.take_from(ask.messages)
                        admitted = self._admit(ask)
                        if isinstance(admitted, AtLimit):
                            await channel.send(admitted)
                        else:
                            answering.add(asyncio.create_task(self._answer(channel, admitted)))
                receiving = asyncio.create_task(channel.receive())
        finally:
            if not receiving.cancel():
                receiving.exception()  # asyncio would log an exception that nobody has retrieved.

    async def _give_sandbox(self, channel: Channel, wanted: WantSandbox) -> None:
        if not self._lease:
            raise UserCodeBug("it asks for a sandbox, and the job has none")
        await channel.send(SandboxReady(**asdict(await self._lease.get(wanted.task_image))))

    def _admit(self, ask: Ask) -> _Admitted | AtLimit:
        rules = self._rules
        if self._turns_begun >= rules.settings.max_turns:
            why = f"The episode has had its {rules.settings.max_turns} turns (environment.maxTurns)."
            return AtLimit(number=ask.number, why=why)
        if ask.follows is not None and ask.follows >= len(self.history.turns):
            raise UserCodeBug("it continues a turn that does not exist")
        try:
            parser = rules.parser if ask.finds_calls else None
            prompt = self.history.next_prompt(ask.follows, ask.messages, ask.tools)
        except InputError as error:
            raise UserCodeBug(str(error)) from None
        if not prompt:
            self.out_of_tokens = True
            why = f"This model's maximum context length is {rules.max_tokens} tokens (environment.maxTokens)."
            return AtLimit(number=ask.number, why=why)
        self._turns_begun += 1
        return _Admitted(ask, prompt, parser)

    async def _answer(self, channel: Channel, admitted: _Admitted) -> None:
        ask = admitted.ask
        prompt = admitted.prompt
        sampling = self._sampling
        room = self._rules.max_tokens - len(prompt.ids)
        max_tokens = min(sampling.max_new_tokens, ask.max_tokens or room, room)
        seed = self._seeds.getrandbits(62)
        cached_on = self.history.turns[-1].worker if self.history.turns else None
        request = Request(
            prompt.ids,
            1,
            max_tokens,
            sampling.temperature,
            sampling.top_p,
            seed,
            tuple(ask.stop_strings),
            cached_on,
            sampling.routes_from(prompt.shared),
            used_by(prompt.ids, self.images.all),
        )
        response = await self._engine.generate(request)
        (completion,) = response.completions
        parsed = self._parse(admitted, completion.ids)
        turn = self.history.add(prompt, completion, parsed.message, response.version, response.worker)
        self._last_reply = reply_text(self._rules.renderer, prompt.ids, completion.ids)
        self.open_thinking = self._rules.renderer.opening(prompt.ids)
        self._opening = self._opening or len(ask.messages)
        self._messages += [*ask.messages, parsed.message]
        self._tool_calls += 1 if parsed.malformed else len(parsed.message.get("tool_calls", ()))
        reply = Reply(
            number=ask.number,
            turn=turn,
            message=parsed.message,
            malformed=parsed.malformed,
            truncated=completion.truncated,
            prompt_tokens=len(prompt.ids),
            completion_tokens=len(completion.ids),
        )
        await channel.send(reply)

    def _parse(self, admitted: _Admitted, ids: list[int]) -> Parsed:
        renderer = self._rules.renderer
        prompt_ids = admitted.prompt.ids
        if admitted.parser:
            return admitted.parser.parse(prompt_ids, ids, admitted.ask.tools or [], self._tool_calls)
        return Parsed(plain_message(renderer, prompt_ids, ids))


def _cut(text: str, length: int) -> str:
    """Shortens a long text. The text is redacted first, because half of a secret would not be recognized later."""
    return text if len(text) <= length else f"{redact(text[: 2 * length + 4096])[:length]}… ({len(text):,} characters)"

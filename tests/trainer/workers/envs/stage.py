"""Runs episodes against a model that reads its replies from a script, with a real tokenizer and chat templates."""

import asyncio
import functools
import json
import sys
import tempfile
import textwrap
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from rljob_api.inputs import Pretrained
from rljob_api.manifest import parse_job
from rljob_trainer.base.types import Completion, Prompt, Row
from rljob_trainer.inference.engine import Response
from rljob_trainer.orchestrator.episodes.base import Sampling
from rljob_trainer.orchestrator.episodes.episode import EpisodeRules
from rljob_trainer.orchestrator.episodes.multi_turn import MultiTurnRunner
from rljob_trainer.text.renderer import Renderer
from rljob_trainer.workers.envs.protocol import ROUTE, connect
from rljob_trainer.workers.envs.server import EnvServer
from rljob_trainer.workers.rewards.scorer import RewardScorer
from rljob_trainer.workers.sandboxes.opening import local_pool
from tools.programs import CHAT_TEMPLATES, program
from tools.tiny import policy_job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = ["<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
GLM = ["<|user|>", "<|observation|>", "<|assistant|>"]
ENDS = {"llama": LLAMA[:2], "glm": GLM[:2]}


@functools.cache
def _family(ends):
    """Returns a temporary folder that holds SmolLM2's tokenizer with the special tokens of other model families."""
    folder = tempfile.TemporaryDirectory()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(LLAMA + GLM, special_tokens=True)
    tokenizer.eos_token = ends[0]
    tokenizer.save_pretrained(folder.name)
    stops = tokenizer.convert_tokens_to_ids([*ends, "<|endoftext|>"])
    AutoConfig.from_pretrained(MODEL, vocab_size=len(tokenizer), eos_token_id=stops).save_pretrained(folder.name)
    return folder


def ends_of(template):
    return next((ends for family, ends in ENDS.items() if template.startswith(family)), ["<|im_end|>"])


@functools.cache
def renderer_of(template="qwen2_5", **variables):
    program("openenv-python")  # The chat templates are installed with this program.
    text = (CHAT_TEMPLATES / f"{template}.jinja").read_text()
    folder = _family(tuple(ends_of(template))).name
    return Renderer(Pretrained(name=folder, chat_template=text, chat_template_kwargs=variables or None))


def spelled_out(renderer, text):
    """Encodes text with one token for each character between the special tokens, as the tokenizer never would."""
    tokens = renderer.encode([text])[0]
    added = renderer.tokenizer.added_tokens_decoder
    pieces = [piece for token in tokens for piece in ([token] if token in added else renderer.spell([token]))]
    return [piece if isinstance(piece, int) else renderer.encode([piece])[0][0] for piece in pieces]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedEngine:
    """A fake inference engine.

    `script` is a list with a reply for each turn, or a function from the prompt's text to the reply.
    """

    def __init__(self, renderer, script):
        self.renderer = renderer
        self.script = script
        self.requests = []
        self.seconds = 0

    async def generate(self, request):
        self.requests.append(request)
        await asyncio.sleep(self.seconds)
        prompt = self.renderer.spell(request.prompt)
        turn = prompt.count("<|im_start|>assistant") - 1
        text = self.script(prompt) if callable(self.script) else self.script[min(turn, len(self.script) - 1)]
        stop = next((stop for stop in request.stop_strings if stop in text), None)
        whole = "".join(text.partition(stop)[:2]) if stop else text + self.renderer.tokenizer.eos_token
        ids = spelled_out(self.renderer, whole)
        kept = ids[: request.max_tokens]
        return Response([Completion(kept, [-1.0] * len(kept), kept != ids)], 0, "script")


class WorkersHere:
    """Runs the real EnvServer on the test's own event loop, which saves starting a process."""

    def __init__(self, settings, config_maps, has_sandbox=False):
        self._server = EnvServer(settings, str(config_maps / (settings.config_map or "")), "key", has_sandbox)
        self._port = asyncio.ensure_future(self._server.listen())

    @asynccontextmanager
    async def connect(self, *, alone=False):
        async with connect(f"http://127.0.0.1:{await self._port}{ROUTE}", "key") as channel:
            yield channel

    async def close(self):
        pass


class Stage:
    """Runs episodes of an environment whose code is in `source`.

    The environment's settings and the rewards refer to names in that code as mine:NAME.
    """

    def __init__(self, folder):
        self.folder = folder
        self.renderer = renderer_of()
        self.workers = WorkersHere
        self.engine_seconds = 0
        self.is_measured = False
        self.engine = None
        self.name = None

    @property
    def module(self):
        return sys.modules[self.name]

    def spec(self, source, environment, **changes):
        self.name = f"mine_{uuid.uuid4().hex}"
        (self.folder / "code").mkdir(exist_ok=True)
        Path(self.folder, "code", f"{self.name}.py").write_text(textwrap.dedent(source))
        needed = [{"regex": {"pattern": "."}}] if environment.keys() & {"tools", "mcp"} else None
        defaults = {"rewards": needed, "errorPolicy": {"retries": 0}, "grpo": {"maxNewTokens": 400}}
        document = policy_job("unused/model", environment={"configMap": "code"} | environment, **defaults | changes)
        return parse_job(_renamed(document, self.name)).spec

    def play(self, source, environment, script, rows=({},), episodes=1, **changes):
        """Runs episodes for every row, and returns all of their trajectories."""
        return asyncio.run(self.run(self.spec(source, environment, **changes), script, rows, episodes))

    async def run(self, spec, script, rows=({},), episodes=1, config_maps=None):
        self.engine = ScriptedEngine(self.renderer, script)
        self.engine.seconds = self.engine_seconds
        self.sandboxes = local_pool(spec)
        scorer = RewardScorer(spec, config_maps or self.folder, sandboxes=self.sandboxes)
        sandboxed = {"has_sandbox": True} if self.sandboxes else {}
        workers = self.workers(spec.environment, config_maps or self.folder, **sandboxed)
        try:
            await scorer.start()
            environment = MultiTurnRunner(
                self.engine, scorer, workers, EpisodeRules.of(spec, self.renderer), self.sandboxes
            )
            sampling = Sampling(episodes, spec.grpo.max_new_tokens, 1, 1, 0, self.is_measured)
            groups = (environment.run_group(prompt_of(columns), sampling, 0) for columns in rows)
            return [trajectory for group in await asyncio.gather(*groups) for trajectory in group]
        finally:
            await scorer.close()
            await workers.close()
            if self.sandboxes:
                await self.sandboxes.close()

    def text_of(self, trajectory):
        """Returns the whole text of a trajectory's only sample, and the part of that text which is trained on."""
        assert not trajectory.score.error
        (sample,) = trajectory.to_samples(1)
        return tuple(
            self.renderer.spell(ids.tolist()) for ids in (sample.token_ids, sample.token_ids[sample.loss_mask])
        )


def prompt_of(columns):
    messages = [{"role": "user", "content": columns.get("prompt", "")}]
    return Prompt(Row("a row", messages, columns.get("answer"), False, columns), [])


def said(trajectory, role):
    return [message["content"] for message in trajectory.transcript.messages if message["role"] == role]


def _renamed(value, name):
    if isinstance(value, dict):
        return {key: _renamed(item, name) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, name) for item in value]
    return value.replace("mine:", f"{name}:") if isinstance(value, str) else value

"""Gives the verifiers package a harness that runs in this process, and a runtime that is the episode's sandbox.

Only a worker that has the package imports this module.
"""

import json
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1 import agent, rollout
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
from verifiers.v1.runtimes import ProgramResult, Runtime, SubprocessRuntimeInfo

from rljob_api.base import Json
from rljob_trainer.workers.envs.adapters.base import Policy
from rljob_trainer.workers.envs.adapters.content import as_content
from rljob_trainer.workers.envs.adapters.shell import shell_tool
from rljob_trainer.workers.envs.adapters.toolbox import Toolbox
from rljob_trainer.workers.sandboxes.client import Connection

__all__ = ["InProcessHarness"]  # The package looks for a harness among these names.
LONGEST_SECONDS = 86400  # The package and the episode have time limits of their own.
_policy: ContextVar[Policy] = ContextVar("policy")


def install() -> None:
    """Makes every agent's runtime a sandbox, so that no task runs the model's code in this worker."""
    rollout.make_runtime = SandboxRuntime
    agent.provision_runtime = _provision


@contextmanager
def for_episode(policy: Policy) -> Iterator[None]:
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


class SandboxRuntime(Runtime):  # type: ignore[misc]
    """Runs a task's commands in the episode's sandbox. An episode whose task runs no command gets none."""

    def __init__(self, config: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.config = config
        self.info = SubprocessRuntimeInfo()
        self.policy = _policy.get()

    async def __aenter__(self) -> "SandboxRuntime":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Does nothing, because the sandbox is made when it is first used."""

    async def alive(self) -> bool:
        return True  # The orchestrator itself notices a sandbox that is lost.

    async def run(self, argv: list[str], env: dict[str, str]) -> Any:
        result = await (await self.sandbox()).run(argv, LONGEST_SECONDS, variables=self.process_env(env))
        return ProgramResult(exit_code=result.exit_code, stdout=result.stdout, stderr=result.stderr)

    async def prepare_uv_script(self, script: str | bytes, env: object = None, *, activate: bool = True) -> list[str]:
        """Returns a command that runs a script with the sandbox's own packages, which must include the script's."""
        data = script.encode() if isinstance(script, str) else script
        path = f"/tmp/script-{hash(data):x}.py"
        await self.write(path, data)
        return ["python3", path]

    async def write(self, path: str, data: bytes) -> None:
        await (await self.sandbox()).write(path, data)

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        return (await (await self.sandbox()).read(path))[:max_bytes]

    async def sandbox(self) -> Connection:
        if not self.policy.has_sandbox:
            raise RuntimeError("the task runs commands, which needs a sandbox. Set spec.sandbox, if only to {}")
        return await self.policy.sandbox()


def _provision(config: Any) -> SandboxRuntime:
    return SandboxRuntime(config)


class InProcessConfig(vf.HarnessConfig):  # type: ignore[misc]
    has_shell: bool = False  # If true, the model gets a shell, provided that the job has sandboxes.


class InProcessHarness(vf.Harness[InProcessConfig]):  # type: ignore[misc]
    """Asks for replies through the package's interception server, and runs the tools that they call."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        **_: Any,
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt or [])
        )
        async with AsyncExitStack() as exits:
            servers = {"mcpServers": {name: {"url": url} for name, url in mcp_urls.items()}}
            tools, routes, clients = await connect_mcp(servers, exits, {"bash"})
            has_shell = self.config.has_shell and runtime.policy.has_sandbox
            shell = shell_tool(await runtime.sandbox(), runtime.process_env({}), None) if has_shell else None
            tools += Toolbox([shell]).schemas if shell else []

            async def result_of(name: str, arguments: Json) -> str:
                if name in routes:
                    return as_content(await call_mcp(clients, routes, name, arguments))
                if shell and name == "bash" and isinstance(arguments.get("command"), str):
                    return await shell(arguments["command"])
                return f"There is no tool {name:.100} with these arguments."

            headers = {"authorization": f"Bearer {secret}"}
            client = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout())
            await exits.enter_async_context(client)
            while True:
                body = {"model": ctx.model, "messages": messages} | ({"tools": tools} if tools else {})
                async with client.post(f"{endpoint.rstrip('/')}/chat/completions", json=body) as response:
                    text = await response.text()
                if not response.ok:
                    return ProgramResult(exit_code=1, stdout="", stderr=text)
                messages.append(message := json.loads(text)["choices"][0]["message"])
                if not message.get("tool_calls"):
                    return ProgramResult(exit_code=0, stdout="", stderr="")
                for call in message["tool_calls"]:
                    result = await result_of(call["function"]["name"], json.loads(call["function"]["arguments"]))
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

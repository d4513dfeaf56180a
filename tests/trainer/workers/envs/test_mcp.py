"""Tests `environment.mcp` against a server of the real mcp package, on loopback."""

import socket
import threading

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from rljob_trainer.base.processes import free_port
from rljob_trainer.workers.errors import Outage
from tests.trainer.workers.envs.stage import call, said


@pytest.fixture(scope="module")
def address():
    tools = MCPServer("arithmetic", log_level="CRITICAL")

    @tools.tool()
    def divide(a: int, b: int) -> float:
        """Divides a by b."""
        if not b:
            raise ToolError("b is 0")
        return a / b

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(tools.streamable_http_app(), log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server.should_exit = True
        thread.join()


def test_the_model_calls_a_servers_tools_and_reads_its_own_mistakes(stage, address):
    calls = call("divide", a=6, b=4) + call("divide", a=1, b=0) + call("divide", a="one") + call("multiply")
    (episode,) = stage.play("", {"mcp": [address]}, [calls, "Done."], grpo={"maxNewTokens": 600})
    assert "Divides a by b." in stage.text_of(episode)[0]
    right, raised, invalid, unknown = said(episode, "tool")
    assert (right, "b is 0" in raised, "error" in invalid, "no tool multiply" in unknown) == ("1.5", True, True, True)
    assert (episode.transcript.tool_errors, episode.score.terms) == (3, {"regex": 1})


def test_a_server_that_is_down_is_an_outage_and_two_tools_of_one_name_are_a_mistake(stage, address):
    down = f"http://127.0.0.1:{free_port()}/mcp"
    (episode,) = stage.play("", {"mcp": [address, down]}, ["Done."])
    assert isinstance(episode.score.error, Outage)
    assert f"the MCP server {down} failed" in str(episode.score.error)
    (episode,) = stage.play("", {"mcp": [address, address]}, ["Done."])
    assert "two MCP servers have a tool named divide" in str(episode.score.error)

"""Tests the images that tools return, and those in an agent's requests."""

import pytest

from rljob_api.inputs import Pretrained
from rljob_trainer.base.images import marked
from rljob_trainer.text.renderer import Renderer
from tests.trainer.vision import image
from tests.trainer.workers.envs.stage import Stage

LOOK = "<tool_call>\n<function=look>\n</function>\n</tool_call>"
AGENT = """
import base64, anthropic, openai
from tests.trainer.vision import file_of, picture
DATA = base64.b64encode(file_of(picture(1))).decode()

def agent(base_url, api_key, url="data:image/png;base64," + DATA):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    def user(part):
        return [{"role": "user", "content": [part]}]
    client.chat.completions.create(model="m", messages=user({"type": "image_url", "image_url": {"url": url}}))
    client.responses.create(model="m", input=user({"type": "input_image", "image_url": url}))
    part = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
    client = anthropic.Anthropic(base_url=base_url, api_key=api_key)
    client.messages.create(model="m", max_tokens=9, messages=user(part))
    return 1
"""


@pytest.fixture
def stage(tmp_path, vision_model_of):
    stage = Stage(tmp_path)
    stage.renderer = Renderer(Pretrained(name=str(vision_model_of("qwen3_5"))))
    return stage


@pytest.mark.parametrize(
    "result",
    ["picture(1)", "file_of(picture(1))", "[{'type': 'image', 'image': picture(1)}, {'type': 'text', 'text': ''}]"],
)
def test_a_tool_shows_an_image(stage, result):
    source = f"from tests.trainer.vision import *\ndef look():\n    'Looks.'\n    return {result}"
    stage.renderer.max_length = 4096
    (trajectory,) = stage.play(source, {"tools": ["mine:look"], "maxTokens": 4096}, [LOOK, "Seen."])
    assert f"<|vision_start|>{marked(image(1).name)}<|vision_end|>" in stage.text_of(trajectory)[0]
    assert [request.images for request in stage.engine.requests] == [(), (image(1),)]


def test_an_agent_sends_an_image_through_each_api(stage):
    (trajectory,) = stage.play(AGENT, {"agent": "mine:agent"}, ["Seen."])
    assert (trajectory.score.reward, [each.images for each in stage.engine.requests]) == (1, [(image(1),)] * 3)


def test_an_agents_address_is_not_fetched(stage, web_folder):
    folder, address = web_folder
    (folder / "a.png").write_bytes(image(1).read())
    (trajectory,) = stage.play(AGENT, {"agent": "mine:agent"}, ["Seen."], [{"url": f"{address}/a.png"}])
    assert ("an image must be a data URL" in str(trajectory.score.error), stage.engine.requests) == (True, [])

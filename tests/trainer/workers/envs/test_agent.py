"""Tests of agents that use the real openai client."""

import pytest

from rljob_trainer.batching.tree import build_tree
from tests.trainer.workers.envs.stage import call, said

AGENTS = """
import asyncio, json
import openai

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
seen = []

def user(text):
    return {"role": "user", "content": text}

async def ask(client, messages, **options):
    seen.append(await client.chat.completions.create(model="any", messages=messages, **options))
    return seen[-1].choices[0].message

async def streamed(client, messages, **options):
    usage = {"stream_options": {"include_usage": True}}
    async with client.chat.completions.stream(model="any", messages=messages, **usage, **options) as stream:
        seen.append(await stream.get_final_completion())
    return seen[-1].choices[0].message

def agent(play):
    async def run(base_url, api_key, **row):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            return await play(client, **row)
    return run

@agent
async def with_tools(client, prompt, how):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, user(prompt)]
    while (reply := await globals()[how](client, messages, tools=TOOLS, temperature=0)).tool_calls:
        messages.append(reply.model_dump())
        for call in messages[-1]["tool_calls"]:
            arguments = json.loads(call["function"]["arguments"])
            call["function"]["arguments"] = json.dumps(arguments, indent=2, sort_keys=True)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(sum(arguments.values()))})
    return float(reply.content == "Five.")

@agent
async def forgetful(client):
    messages = [user("One?")]
    messages += [await ask(client, messages), user("Two?")]
    messages += [await ask(client, messages), user("Three?")]
    messages[3] = {"role": "assistant", "content": "(left out)"}
    messages += [await ask(client, messages), user("Four?")]
    await ask(client, messages)
    return 1

@agent
async def branching(client):
    messages = [user("One?")]
    messages.append(await ask(client, messages))
    await asyncio.gather(*(ask(client, [*messages, user(text)]) for text in ("Left?", "Right?")))
    return 1

@agent
async def endless(client, catches):
    messages = [user("Go on.")]
    try:
        while True:
            messages += [await ask(client, messages), user("Go on.")]
    except openai.BadRequestError as error:
        seen.append(error.code)
        if catches:
            return 0.25
        raise

def blocking(base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    model = client.models.list().data[0].id
    messages = [user("Think.")]
    for options in ({"stop": "Observation:"}, {"max_tokens": 3}):
        seen.append(client.chat.completions.create(model=model, messages=messages, **options).choices[0])
        messages += [seen[-1].message, user("Again.")]

@agent
async def wrong(client):
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    for attempt in (
        ask(client, [user("Hi")], n=2),
        ask(client, [user(picture)]),
        ask(client.with_options(api_key="another"), [user("Hi")]),
        client.embeddings.create(model="any", input="Hi"),
    ):
        try:
            await attempt
        except openai.APIStatusError as error:
            seen.append((error.status_code, error.message))
    return 1
"""


@pytest.mark.parametrize("how", ["ask", "streamed"])
def test_an_agent_that_respells_its_tool_calls_is_one_sequence_at_the_jobs_temperature(stage, how):
    script = ["So. " + call("add", b=2, a=3) + call("other"), "Five."]
    (episode,) = stage.play(AGENTS, {"agent": "mine:with_tools"}, script, [{"prompt": "Add.", "how": how}])
    whole, trained = stage.text_of(episode)
    assert whole.startswith("<|im_start|>system\nBe brief.")
    assert trained == "<|im_end|>".join([*script, ""])
    assert (said(episode, "tool"), episode.score.correct) == (["5", "0"], True)
    assert (episode.transcript.tool_calls, episode.transcript.tool_errors) == (2, 1)
    assert [response.choices[0].finish_reason for response in stage.module.seen] == ["tool_calls", "stop"]
    assert stage.module.seen[-1].usage.total_tokens == len(episode.to_samples(1)[0].token_ids)
    assert {request.temperature for request in stage.engine.requests} == {1}


def trained_texts(stage, samples):
    return [stage.renderer.decode(sample.token_ids[sample.loss_mask].tolist()) for sample in samples]


def test_an_agent_that_rewrites_its_history_forks_and_the_tree_holds_the_shared_part_once(stage):
    (episode,) = stage.play(AGENTS, {"agent": "mine:forgetful"}, ["First.", "Second.", "Third.", "Fourth."])
    samples = episode.to_samples(1)
    assert trained_texts(stage, samples) == ["First.Second.", "Third.Fourth."]
    assert "(left out)" in stage.renderer.spell(samples[1].token_ids.tolist())
    inputs = [sample.input_ids for sample in samples]
    assert len(build_tree(inputs)) == sum(map(len, inputs)) - len(stage.engine.requests[1].prompt)


def test_a_turn_that_two_branches_continue_is_trained_on_once(stage):
    (episode,) = stage.play(AGENTS, {"agent": "mine:branching"}, ["Trunk.", "Branch."])
    assert trained_texts(stage, episode.to_samples(1)) == ["Trunk.Branch.", "Branch."]


@pytest.mark.parametrize("limit", [{"maxTurns": 2}, {"maxTokens": 60}])
def test_an_agent_at_a_limit_is_told_so_and_has_not_failed(stage, limit):
    rows = [{"catches": True}, {"catches": False}]
    episodes = stage.play(AGENTS, {"agent": "mine:endless"} | limit, ["More."], rows)
    assert [(len(episode.turns), episode.score.reward) for episode in episodes] == [(2, 0.25), (2, 0)]
    assert [episode.score.gave_up for episode in episodes] == [False, True]
    assert stage.module.seen.count("context_length_exceeded") == 2


def test_a_blocking_agent_with_its_own_stop_strings_and_no_reward(stage):
    rewards = [{"regex": {"pattern": "Act"}}]
    (episode,) = stage.play(AGENTS, {"agent": "mine:blocking"}, ["Act. Observation: made up"], rewards=rewards)
    assert [(choice.message.content, choice.finish_reason) for choice in stage.module.seen] == [
        ("Act. ", "stop"),
        ("Act", "length"),
    ]
    assert stage.text_of(episode)[1] == "Act. Observation:Act"
    assert episode.score.terms == {"environment": None, "regex": 1}


def test_what_an_episode_cannot_serve_is_refused_and_an_agent_that_gets_no_reply_has_failed(stage):
    (episode,) = stage.play(AGENTS, {"agent": "mine:wrong"}, ["Hi"])
    statuses, messages = zip(*stage.module.seen, strict=True)
    assert statuses == (400, 400, 401, 404)
    assert "n: Input should be 1" in messages[0]
    assert "messages.0.content.0.image_url" in messages[1]
    assert "is no data URL" in messages[1]
    assert "without asking the model" in str(episode.score.error)

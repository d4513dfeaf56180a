"""Tests /responses and /v1/messages with the real openai and anthropic clients, and with OpenAI's Agents SDK."""

import pytest

from tests.trainer.workers.envs.stage import call, said

AGENTS = """
import json
import anthropic, openai

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
seen = []

def total(arguments):
    return str(sum(arguments.values()))

async def responses(base_url, api_key, how):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, _strict_response_validation=True)
    options = {"model": "any", "instructions": "Be brief.", "input": [{"role": "user", "content": "Add."}]}
    options["tools"] = [{"type": "function", "name": "add", "parameters": SCHEMA, "strict": False}]
    while True:
        if how == "stream":
            async with client.responses.stream(**options) as stream:
                seen.append([event.delta async for event in stream if event.type == "response.output_text.delta"])
                response = await stream.get_final_response()
        else:
            response = await client.responses.create(**options)
        calls = {item.call_id: json.loads(item.arguments) for item in response.output if item.type == "function_call"}
        results = [{"type": "function_call_output", "call_id": id, "output": total(each)} for id, each in calls.items()]
        if not results:
            return float(response.output_text == "Five.")
        if how == "by id":
            options |= {"input": results, "previous_response_id": response.id}
        else:
            options["input"] = [*options["input"], *response.output, *results]

async def messages(base_url, api_key, how):
    client = anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key, _strict_response_validation=True)
    history = [{"role": "user", "content": "Add."}]
    while True:
        system = [f"x-anthropic-billing-header: {len(history)}", "Be brief."]
        options = {"model": "any", "max_tokens": 999, "messages": history}
        options["system"] = [{"type": "text", "text": text} for text in system]
        options["tools"] = [{"name": "add", "input_schema": SCHEMA}]
        if how == "stream":
            async with client.messages.stream(**options) as stream:
                seen.append([text async for text in stream.text_stream])
                reply = await stream.get_final_message()
        else:
            reply = await client.messages.create(**options)
        if reply.stop_reason != "tool_use":
            return float((reply.content[0].text, reply.stop_reason) == ("Five.", "end_turn"))
        uses = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": total(use.input)} for use in uses]
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]

async def sdk(base_url, api_key, how):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    @function_tool
    def add(a: int, b: int) -> int:
        return a + b

    agent = Agent(name="Adder", instructions="Be brief.", tools=[add])
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    if how == "stream":
        result = Runner.run_streamed(agent, "Add.", run_config=config)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, "Add.", run_config=config)
    return float(result.final_output == "Five.")

async def demanding(base_url, api_key):
    ours = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    theirs = anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key)
    chat = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 999}
    form = {"type": "json_schema", "name": "a", "schema": SCHEMA}
    for attempt in (
        ours.chat.completions.create(**chat, tool_choice="required"),
        ours.chat.completions.create(**chat, response_format={"type": "json_object"}),
        ours.responses.create(model="any", input="Hi", tool_choice={"type": "function", "name": "add"}),
        ours.responses.create(model="any", input="Hi", text={"format": form}),
        ours.responses.create(model="any", input="Hi", tools=[{"type": "web_search"}]),
        ours.responses.create(model="any", input="Hi", previous_response_id="resp_of_another"),
        theirs.messages.create(**chat, tool_choice={"type": "any"}),
        theirs.messages.create(**chat, output_config={"format": form}),
        theirs.messages.create(**chat | {"messages": [*chat["messages"], {"role": "assistant", "content": "{"}]}),
    ):
        try:
            await attempt
        except (openai.BadRequestError, anthropic.BadRequestError) as error:
            seen.append(error.message)
    chat["tools"] = [{"name": "add", "input_schema": SCHEMA}]
    for options in (
        {"tool_choice": {"type": "none"}},
        {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        {"stop_sequences": ["."]},
    ):
        reply = await theirs.messages.create(**chat, **options)
        seen.append(([block.type for block in reply.content], reply.stop_reason))
    return 1
"""
SCRIPT = ["So. " + call("add", b=2, a=3) + call("add", a=1, b=0), "Five."]


@pytest.mark.parametrize(
    ("agent", "how"),
    [
        ("responses", "by id"),
        *((agent, how) for agent in ("responses", "messages", "sdk") for how in ("whole", "stream")),
    ],
)
def test_an_agent_with_tools_is_one_sequence_in_every_format(stage, monkeypatch, agent, how):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # A real worker gets this variable from its pool.
    (episode,) = stage.play(AGENTS, {"agent": f"mine:{agent}"}, SCRIPT, [{"how": how}])
    whole, trained = stage.text_of(episode)
    assert whole.startswith("<|im_start|>system\nBe brief.")
    assert '"name": "add"' in whole.partition("<|im_end|>")[0]
    assert trained == "<|im_end|>".join([*SCRIPT, ""])
    assert (said(episode, "tool"), episode.score.correct) == (["5", "1"], True)
    assert stage.module.seen[1:] == ([["Five."]] if how == "stream" and agent != "sdk" else [])


def test_a_demand_on_the_reply_is_honoured_or_refused_and_never_ignored(stage):
    stage.play(AGENTS, {"agent": "mine:demanding"}, SCRIPT)
    *refusals, without_tools, with_one_tool, stopped = stage.module.seen
    causes = ["tool_choice", "response_format"] * 2 + ["tools.0.type", "previous_response_id"]
    for refusal, cause in zip(refusals, [*causes, *causes[:2], "prefilled"], strict=True):
        assert cause in refusal
    assert without_tools == (["text"], "end_turn")
    assert with_one_tool == (["text", "tool_use"], "tool_use")
    assert stopped == (["text"], "stop_sequence")

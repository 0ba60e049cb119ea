"""The Responses API. Every test runs against `host` and against the training proxy."""

import asyncio

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import BaseModel, TypeAdapter

from drillyard.interop.openai import responses
from tests.engine.chat.kit import TOOLS, user
from tests.interop.openai.conftest import scripted
from tests.interop.trl.kit import call

FLAT = [{"type": "function"} | tool["function"] for tool in TOOLS]
SEARCHING = "<think>\nHm.\n</think>\n\nLooking.\n" + call("search", '{"query": "a"}') + "\n" + call("finish")


class Verdict(BaseModel):
    good: bool


def ask(client, **keys):
    """The answer is held to OpenAI's own type, which its client does not do."""
    return Response.model_validate(client.responses.create(model="any", input="Hi", extra_body=keys).to_dict())


def results(answer):
    calls = [item for item in answer.output if item.type == "function_call"]
    return [{"type": "function_call_output", "call_id": c.call_id, "output": f"Result of {c.name}"} for c in calls]


@pytest.mark.parametrize("stored", [False, True])
def test_a_conversation_goes_on_from_its_items_or_from_the_previous_response(connect, stored):
    client = connect(policy := scripted(SEARCHING, "Found."))
    first = ask(client, tools=FLAT, instructions="Be brief.")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    history = [] if stored else [user("Hi"), *(item.to_dict() for item in first.output)]
    keys = {"input": history + results(first), "previous_response_id": first.id if stored else None}
    second = ask(client, tools=FLAT, instructions="Be brief.", **keys)
    before, after = map(policy.sampler.tokenizer.decode, policy.sampler.seen)
    assert after.startswith(before + SEARCHING) and after.count("Be brief.") == 1 and "Result of finish" in after
    assert (second.output_text, second.usage.input_tokens) == ("Found.", len(policy.sampler.seen[1]))


def test_a_response_that_is_not_stored_or_has_made_room_cannot_be_continued(connect, monkeypatch):
    monkeypatch.setattr(responses, "MOST_STORED_BYTES", 100)
    client = connect(scripted("a"))
    oldest, newest, unstored = ask(client), ask(client), ask(client, store=False)
    for gone in (oldest, unstored):
        with pytest.raises(openai.BadRequestError, match="names no response"):
            ask(client, previous_response_id=gone.id)
    assert ask(client, previous_response_id=newest.id).output_text == "a"


def test_a_reply_that_is_cut_off_is_incomplete(connect):
    answer = ask(connect(scripted("abcdef")), max_output_tokens=2)
    assert (answer.output_text, answer.status) == ("ab", "incomplete")
    assert answer.incomplete_details.reason == "max_output_tokens"


def test_a_stream_has_openais_events_and_says_the_same(connect):
    client = connect(scripted(SEARCHING))
    sent = [event.to_dict() for event in client.responses.create(model="any", input="Hi", tools=FLAT, stream=True)]
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
    assert [event.delta for event in events if event.type.endswith("delta")] == [
        "Hm.",
        "Looking.",
        '{"query": "a"}',
        "{}",
    ]
    with client.responses.stream(model="any", input="Hi", tools=FLAT) as stream:
        assert stream.get_final_response().output_text == "Looking."


def test_a_format_and_a_tool_choice_are_held_by_the_grammar(connect, random_model):
    client = connect(random_model)
    assert isinstance(client.responses.parse(model="any", input="Hi", text_format=Verdict).output_parsed, Verdict)
    (made,) = ask(client, tools=FLAT, tool_choice={"type": "function", "name": "finish"}).output
    assert (made.name, made.arguments) == ("finish", "{}")


@pytest.mark.parametrize(("said", "flag"), [("Hello", None), (call("finish"), None), (call("fly"), True)])
def test_both_apis_say_that_a_turn_was_malformed(connect, said, flag):
    client = connect(scripted(said))
    chat = {"model": "any", "messages": [user("Hi")], "tools": TOOLS}
    *_, last_chunk = client.chat.completions.create(**chat, stream=True)
    *_, last_event = client.responses.create(model="any", input="Hi", tools=FLAT, stream=True)
    whole = client.chat.completions.create(**chat).choices[0], ask(client, tools=FLAT)
    assert {getattr(each, "malformed", None) for each in (*whole, last_chunk.choices[0], last_event.response)} == {flag}


def test_what_we_lack_is_refused_by_name(connect):
    client = connect(scripted("a"))
    lacking = ResponseCreateParamsBase.__annotations__.keys() - responses.ResponsesRequest.model_fields.keys()
    cases = {key: {key: 1} for key in lacking} | {
        "web_search": {"tools": [{"type": "web_search"}]},
        "item_reference": {"input": [{"type": "item_reference", "id": "a"}]},
        "input_file": {"input": [user([{"type": "input_file", "file_id": "a"}])]},
        "verbosity": {"text": {"verbosity": "high"}},
        "reasoning": {"reasoning": {"effort": "high"}},
    }
    for name, keys in cases.items():
        with pytest.raises(openai.BadRequestError, match=name):
            ask(client, **keys)


@pytest.mark.slow
def test_a_stock_agent_of_the_agents_sdk_calls_a_tool_and_gives_typed_output(connect):
    from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool

    @function_tool
    def inspect(item: str) -> str:
        """Look at an item."""
        return f"The {item} is fine"

    policy = scripted(call("inspect", '{"item": "lamp"}'), '{"good": true}')
    client = openai.AsyncOpenAI(base_url=connect(policy).base_url, api_key="-")
    agent = Agent(name="a", model=OpenAIResponsesModel("any", client), tools=[inspect], output_type=Verdict)
    result = asyncio.run(Runner.run(agent, "Is it good?", run_config=RunConfig(tracing_disabled=True)))
    assert result.final_output == Verdict(good=True)
    assert "The lamp is fine" in policy.sampler.tokenizer.decode(policy.sampler.seen[-1])


@pytest.mark.slow
@pytest.mark.parametrize("use_responses", [True, False])
def test_an_agent_of_the_agents_sdk_may_keep_its_default_model(connect, use_responses):
    from agents import Agent, OpenAIProvider, RunConfig, Runner

    client = openai.AsyncOpenAI(base_url=connect(scripted("a")).base_url, api_key="-")
    provider = OpenAIProvider(openai_client=client, use_responses=use_responses)
    config = RunConfig(model_provider=provider, tracing_disabled=True)
    assert asyncio.run(Runner.run(Agent(name="a"), "Hi", run_config=config)).final_output == "a"


@pytest.mark.slow
def test_an_agent_of_pydantic_ai_may_keep_the_name_of_a_reasoning_model(connect):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def finish() -> str:
        return "Done"

    client = connect(scripted("<think>\nHm.\n</think>\n\n" + call("finish"), "a"))
    model = OpenAIResponsesModel("gpt-5.1", provider=OpenAIProvider(base_url=str(client.base_url), api_key="-"))
    assert asyncio.run(Agent(model, tools=[finish]).run("Hi")).output == "a"

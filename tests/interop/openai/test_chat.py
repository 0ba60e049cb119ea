"""Chat completions. Every test runs against `host` and against the training proxy."""

import asyncio
import base64
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from PIL import Image
from pydantic import BaseModel

from drillyard.interop.openai import server
from drillyard.interop.openai.request import ChatRequest
from drillyard.interop.openenv.server import arrival
from tests.engine.chat.kit import TOOLS, schema, user
from tests.interop.openai.conftest import scripted
from tests.interop.openenv.kit import eventually
from tests.interop.trl.kit import call

GCD = schema("math.gcd", "", ["a"], a={"enum": [4, 6]})
TWO_CALLS = "\n".join([call("math.gcd", '{"a": 4}'), call("math.gcd", '{"a": 6}')])


def ask(client, **keys):
    """The answer is held to OpenAI's own type, which its client does not do."""
    answer = client.chat.completions.create(model="any", messages=[user("Hi")], extra_body=keys)
    return ChatCompletion.model_validate(answer.to_dict())


def calls_of(answer):
    return [(c.function.name, json.loads(c.function.arguments)) for c in answer.choices[0].message.tool_calls or ()]


def blank_image():
    Image.new("1", (4096, 4096)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def test_usage_counts_the_whole_prompt_of_every_request(connect):
    client, messages = connect(policy := scripted("abc")), [user("Hi")]
    for _ in range(3):
        answer = ask(client, messages=messages)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(policy.sampler.seen[-1]), 4)
        messages += [answer.choices[0].message.to_dict(), user("More")]
    assert "Hi" in policy.sampler.tokenizer.decode(policy.sampler.seen[-1])


def test_the_model_is_shown_the_request_as_its_template_writes_it(connect):
    tools = [{"type": "function", "function": {"name": "bare", "strict": False}}, GCD]
    ask(connect(policy := scripted("a")), tools=tools)
    assert policy.sampler.seen == [policy.chat.dialogue(tools).open([user("Hi")])]


@pytest.mark.parametrize(("keys", "count"), [({"max_tokens": 8}, 8), ({"max_completion_tokens": 8}, 8), ({}, 24)])
def test_a_reply_ends_at_its_token_limit_and_the_conversation_goes_on(connect, keys, count):
    client, messages = connect(scripted("x" * 99, turn_tokens=24)), [user("Hi")]
    for _ in range(2):
        (choice,) = ask(client, messages=messages, **keys).choices
        assert (choice.message.content, choice.finish_reason) == ("x" * count, "length")
        messages += [choice.message.to_dict(), user("Go on")]


def test_nothing_after_a_stop_string_is_given_counted_or_remembered(connect):
    client = connect(policy := scripted(f"one. two! three {call('finish')}", turn_tokens=40))
    answer = ask(client, stop=["!", ". t"], tools=TOOLS)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, answer.usage.completion_tokens) == ("one", "stop", 6)
    ask(client, messages=[user("Hi"), choice.message.to_dict(), user("And?")], tools=TOOLS)
    assert "one." not in policy.sampler.tokenizer.decode(policy.sampler.seen[-1])


def test_a_turn_has_several_calls_unless_the_request_allows_one(connect):
    client = connect(scripted(TWO_CALLS))
    both, one = ask(client, tools=[GCD]), ask(client, tools=[GCD], parallel_tool_calls=False)
    assert calls_of(both) == [("math.gcd", {"a": 4}), ("math.gcd", {"a": 6})] and calls_of(one) == calls_of(both)[:1]
    assert one.choices[0].finish_reason == "tool_calls" and one.usage.completion_tokens < both.usage.completion_tokens


@pytest.mark.parametrize("text", [call("fly"), call("math.gcd", "{")])
def test_a_call_that_cannot_be_run_comes_as_text(connect, text):
    assert ask(connect(scripted(text)), tools=[GCD]).choices[0].message.to_dict()["content"] == text


def test_the_older_functions_are_answered_in_their_own_form(connect):
    client = connect(policy := scripted(TWO_CALLS))
    (choice,) = ask(client, functions=[GCD["function"]]).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "math.gcd")
    history = [user("Hi"), choice.message.to_dict(), {"role": "function", "name": "math.gcd", "content": "Two"}]
    ask(client, functions=[GCD["function"]], messages=history)
    prompt = policy.sampler.tokenizer.decode(policy.sampler.seen[-1])
    assert '{"a": 4}' in prompt and '{"a": 6}' not in prompt and "<tool_response>\nTwo" in prompt


def test_two_calls_can_be_sent_back_under_a_template_that_writes_one(connect):
    two = "\n".join(f'{{"name": "math.gcd", "parameters": {{"a": {a}}}}}' for a in (4, 6))
    client = connect(scripted(two, "Done", template="llama3_1", end="<|eot_id|>"))
    message = ask(client, tools=[GCD]).choices[0].message
    results = [{"role": "tool", "tool_call_id": made.id, "content": "2"} for made in message.tool_calls]
    answer = ask(client, tools=[GCD], messages=[user("Anew"), message.to_dict(), *results])
    assert len(results) == 2 and answer.choices[0].message.content == "Done"


def test_logprobs_spell_the_reply(connect):
    content = ask(connect(scripted("a é日")), logprobs=True).choices[0].logprobs.content
    assert [each.token for each in content] == ["a", " ", "", "é", "", "", "日"]
    assert {each.logprob for each in content} == {-1}


def test_a_stream_says_the_same(connect):
    client = connect(scripted(TWO_CALLS))
    keys = {"tools": [GCD], "n": 2, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model="any", messages=[user("Hi")], extra_body=keys) as stream:
        streamed = stream.get_final_completion()
    whole = ask(client, tools=[GCD], n=2)
    assert (calls_of(streamed), streamed.usage, len(streamed.choices)) == (calls_of(whole), whole.usage, 2)


def test_choices_differ_unless_top_p_is_0_and_a_seed_repeats_them(connect, random_model):
    client = connect(random_model)

    def texts(**keys):
        return [choice.message.content for choice in ask(client, n=3, max_tokens=8, **keys).choices]

    assert len(set(seeded := texts(seed=1))) == 3 and texts(seed=1) == seeded != texts(seed=2)
    assert len({*texts(top_p=0), *texts(top_p=1e-50)}) == 1


def test_the_grammar_holds_only_a_request_that_demands_a_call(connect, random_model):
    client, tools = connect(random_model), [GCD, TOOLS[1]]
    named = {"type": "function", "function": {"name": "math.gcd"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    assert not calls_of(ask(client, tools=tools, max_tokens=8))
    assert calls_of(ask(client, tools=tools, tool_choice="required"))
    assert [name for name, _ in calls_of(ask(client, tools=tools, tool_choice=named))] == ["math.gcd"]
    assert {name for name, _ in calls_of(ask(client, tools=tools, tool_choice=allowed))} == {"math.gcd"}


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


@pytest.mark.parametrize("text", [call("math.gcd", '{"a": 5}'), "No call"])
def test_a_strict_tool_has_its_calls_held_by_the_grammar_and_leaves_a_reply_free(connect, text):
    policy = scripted(text)
    wished = policy.sampler.tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False)

    def write(request):
        """What it wishes to, and the first token that is allowed wherever that is not."""
        if request.constraint is None:
            return wished
        tokens = []
        for token in wished:
            (allowed,) = request.constraint.allowed()
            tokens.append(request.constraint.take(token if token in allowed else int(allowed.ids()[0]), 99))
        return tokens

    policy.sampler.script, client = write, connect(policy)
    free, held = ask(client, tools=[GCD]), ask(client, tools=[strict(GCD)])
    if text == "No call":
        assert held.choices[0].message.content == text
    else:
        assert (calls_of(free), calls_of(held)) == ([("math.gcd", {"a": 5})], [("math.gcd", {"a": 4})])


def test_with_no_grammar_a_call_that_does_not_fit_a_strict_tool_comes_as_text(connect):
    turns = [call("math.gcd", f'{{"a": {a}}}') for a in (5, 6)]
    client = connect(replace(scripted(*turns), grammars_on_demand=lambda: None))
    assert ask(client, tools=[strict(GCD)]).choices[0].message.content == turns[0]
    assert calls_of(ask(client, tools=[strict(GCD)])) == [("math.gcd", {"a": 6})]
    with pytest.raises(openai.BadRequestError, match="strict"):
        ask(client, tools=[{"type": "function", "function": {"name": "a", "strict": "yes"}}])


def test_a_reply_fits_the_response_format(connect, random_model):
    class Point(BaseModel):
        left: bool

    class Path(BaseModel):
        start: Point

    client = connect(random_model)
    parsed = client.chat.completions.parse(model="any", messages=[user("Hi")], response_format=Path)
    assert isinstance(parsed.choices[0].message.parsed.start.left, bool)
    assert ask(client, response_format={"type": "json_object"}, max_tokens=30).choices[0].message.content[0] == "{"
    with pytest.raises(openai.BadRequestError, match="cannot be held to this schema"):
        ask(client, response_format={"type": "json_schema", "json_schema": {"schema": {"not": {"const": 1}}}})


def test_a_demand_that_no_grammar_can_serve_is_refused(connect):
    with pytest.raises(openai.BadRequestError, match="tool_choice needs a grammar"):
        ask(connect(replace(scripted("a"), grammars_on_demand=lambda: None)), tools=TOOLS, tool_choice="required")


def test_every_key_that_is_not_obeyed_is_refused_by_name(connect):
    client = connect(scripted("a"))
    for key in {*CompletionCreateParamsBase.__annotations__, "top_k"} - ChatRequest.model_fields.keys():
        with pytest.raises(openai.BadRequestError, match=f"{key} is not supported"):
            ask(client, **{key: 1})
    assert ask(client, frequency_penalty=0, store=False, audio=None, user="me").choices[0].message.content == "a"


def test_no_value_of_any_key_is_an_error_of_the_servers(connect):
    client = connect(scripted("a"))
    odd = [-1, 1e300, "x", [], [1], [{}], {"type": []}, {"function": 1}, [{"role": "user", "tool_calls": 1}]]
    for key in ChatRequest.model_fields:
        for value in odd:
            try:
                assert ask(client, **{key: value}).choices[0].message.content == "a"
            except openai.BadRequestError as error:
                assert key.removesuffix("s") in error.message


@pytest.mark.parametrize(
    ("keys", "status", "said"),
    [
        (lambda big: {"messages": [user(big)]}, 400, "characters"),
        (lambda big: {"tools": [schema("a", big)]}, 400, "characters"),
        (lambda big: {"messages": [user("a") | {"name": big}]}, 400, "characters"),
        (
            lambda big: {"messages": [{"role": "assistant", "function_call": {"name": "a", "arguments": big}}]},
            400,
            "characters",
        ),
        (lambda big: {"response_format": {"type": "json_schema", "json_schema": {"schema": {big: 1}}}}, 400, "most"),
        (lambda big: {"messages": [user(big * 2)]}, 413, "at most"),
        (lambda big: {"messages": [user([blank_image()])] * 8}, 400, "pixels"),
        (lambda big: {"messages": [user([{"type": "image_url", "image_url": "a.png"}])]}, 400, "never fetched"),
    ],
)
def test_what_is_too_large_is_refused_before_it_is_worked_on(connect, keys, status, said):
    client = connect(policy := scripted("a"))
    for answered in range(2):
        with pytest.raises(openai.APIStatusError, match=said) as caught:
            ask(client, **keys("x " * 1_950_000))
        assert caught.value.status_code == status and len(policy.sampler.seen) == answered
        assert ask(client).choices[0].message.content == "a"


def test_a_first_prompt_that_outgrows_the_context_can_be_sent_again_shorter(connect):
    client = connect(scripted("a"))
    with pytest.raises(openai.BadRequestError) as caught:
        ask(client, messages=[user("x" * 60_000)])
    assert caught.value.code == "context_length_exceeded" and ask(client).choices[0].message.content == "a"


def test_a_model_can_be_looked_up_and_another_route_is_refused_by_name(connect):
    client = connect(scripted("a"))
    (listed,) = client.models.list()
    assert client.models.retrieve(listed.id) == listed
    with pytest.raises(openai.NotFoundError, match="only model"):
        client.models.retrieve("org/other")
    with pytest.raises(openai.NotFoundError, match="embeddings is not supported"):
        client.embeddings.create(model="any", input="a")


def test_clients_that_hang_up_give_their_places_back_and_are_not_generated_for(connect, monkeypatch):
    monkeypatch.setattr(server, "MOST_OPEN", 4)
    policy, going, begun = scripted("a"), threading.Event(), []
    sample = policy.sampler.sample

    async def held(request):
        begun.append(request)
        while not going.is_set():
            await asyncio.sleep(0.005)
        return await sample(request)

    def is_full():
        try:
            ask(client.with_options(timeout=0.3))
        except (openai.RateLimitError, openai.APITimeoutError) as error:
            return isinstance(error, openai.RateLimitError)

    policy.sampler.sample, client = held, connect(policy)
    url, body = client.base_url, json.dumps({"messages": [user("Hi")], "n": 4})
    with socket.create_connection((url.host, url.port)) as leaving:
        head = f"POST {url.path}chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        leaving.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: begun)
        assert is_full()
    eventually(lambda: not is_full())
    going.set()
    # In training, the turn that had begun is finished.
    assert ask(client).choices[0].message.content == "a" and len(policy.sampler.seen) <= 3


def test_requests_at_once_each_get_their_own_answer(connect):
    client = connect(scripted("x" * 20))
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda count: ask(client, max_tokens=count).choices[0].message.content, range(1, 7))
    assert list(map(len, answers)) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat/comp", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET /"])
def test_a_connection_that_stalls_in_its_headers_is_closed(connect, monkeypatch, sent):
    url = connect(scripted("a")).base_url
    assert httpx.get(f"{url}models", trust_env=False).is_success
    monkeypatch.setattr(arrival, "HEADER_SECONDS", 0.1)
    with socket.create_connection((url.host, url.port), timeout=4) as stalled:
        stalled.sendall(sent)
        if b"health" in sent:
            assert b"200" in stalled.recv(4096)
            stalled.sendall(b"he")
        assert b"".join(iter(lambda: stalled.recv(4096), b"")) in (b"", b'{"status":"healthy"}')

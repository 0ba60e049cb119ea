"""What `host` does and the training proxy does not."""

import asyncio
from dataclasses import replace
from itertools import product

from drillyard.core.background import wait_for
from drillyard.engine.samplers.local import LocalSampler
from drillyard.envs.calls.env import Calls
from drillyard.envs.logs import read_log
from drillyard.interop.openai.request import ChatRequest
from drillyard.pipeline.host import Hosted
from tests.engine.chat.kit import TOOLS, user
from tests.interop.openai.conftest import random_model, scripted  # noqa: F401
from tests.interop.trl.kit import call


def answers(hosted, *requests):
    async def together():
        made = (ChatRequest.model_validate({"messages": [user("Hi")]} | keys) for keys in requests)
        return await asyncio.gather(*(hosted.answer("", request) for request in made))

    return wait_for(together())


def test_requests_at_any_temperatures_share_a_batch_and_get_what_they_would_alone(random_model, monkeypatch):  # noqa: F811
    sizes, advance = [], LocalSampler._advance
    monkeypatch.setattr(LocalSampler, "_advance", lambda self, rows: (sizes.append(len(rows)), advance(self, rows)))
    hosted = Hosted(random_model)
    requests = [{"seed": seed, "temperature": t, "max_tokens": 6} for t in (0, 2) for seed in (1, 2)]
    together = [turn.sampled_tokens for turn in answers(hosted, *requests)]
    assert sizes[0] == 4 and together == [answers(hosted, keys)[0].sampled_tokens for keys in requests]
    assert together[0] == together[1] != together[2] != together[3]


def test_a_run_that_trained_with_a_grammar_is_hosted_without(random_model):  # noqa: F811
    guided = replace(random_model, grammars=random_model.grammars_on_demand())
    (turn,) = answers(Hosted(guided), {"tools": TOOLS, "max_tokens": 4})
    assert turn.allowed and not any(turn.allowed)


def test_the_log_is_what_the_calls_environment_reads_less_flawed_replies(tmp_path):
    model = scripted(call("search", '{"query": "é"}'), call("fly"), "Cut off here", "Hello")
    keys = [{"messages": [user(f"Q{n}")], "tools": TOOLS, "max_tokens": 3 if n == 2 else 99} for n in range(4)]
    with (tmp_path / "log.jsonl").open("ab") as log:
        answers(Hosted(model, log), *keys)
        env, logged = Calls(eval_data=log.name), {}
    for task in env.tasks("eval"):
        question, reply = env.reset(task)[0]["content"], next(env.oracle())
        logged[question] = reply.text or reply.calls[0].arguments
    assert logged == {"Q0": {"query": "é"}, "Q3": "Hello"} and list(env.tools) == ["search", "finish"]


def test_no_reply_or_history_makes_the_log_unreadable(tmp_path):
    def called(name, arguments):
        calls = [{"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}]
        return [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "tool_call_id": "1", "content": "Done"}]

    sound = called("search", '{"query": "a"}')
    flawed = [called("search", '{"q": 1}'), called("fly", "{}")]
    flawed += [[{"role": "assistant", "content": text}, user("And?")] for text in ("", call("fly"))]
    unreadable = [{"role": "assistant", "content": "<tool_call>{</tool_call>"}, user("And?")]
    replies = ["Hello", "", "<think>\nHm.\n</think>\n\n", call("search", '{"q": 1}'), call("search", '{"query": 1}')]
    with (path := tmp_path / "log.jsonl").open("ab") as log:
        for said, history, choice in product(replies, [sound, *flawed, unreadable], ["auto", "none"]):
            keys = {"messages": [user("Hi"), *history], "tools": TOOLS, "tool_choice": choice}
            answers(Hosted(scripted(said), log), keys)
    logged = [row.messages for row in read_log(path)]
    assert Calls(eval_data=str(path)).tasks("eval") and {messages[-1]["content"] for messages in logged} == {"Hello"}
    assert [messages[1].get("weight") for messages in logged] == [None] + [0] * 9

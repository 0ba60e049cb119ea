import pytest

from drillyard.core.episode import Reply
from drillyard.engine.chat.format import ChatFormat
from tests.engine.chat.kit import TOOLS, call, encode, parse, source, tokenizer_for, user, written

WANTED = (call("search", query='a, b: "c")', limit=3),)
QUERY = '"a, b: \\"c\\")"'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "gemma4",
            "<|channel>thought\nfinish()\n<channel|>"
            '<|tool_call>call:search{query:<|"|>a, b: "c")<|"|>,limit:3}<tool_call|>',
        ),
        ("lfm2", f"<|tool_call_start|>[search(query={QUERY}, limit=3)]<|tool_call_end|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>\nfinish()\n<|end|><|start|>assistant<|channel|>commentary "
            f'to=functions.search <|constrain|>json<|message|>{{"query": {QUERY}, "limit": 3}}',
        ),
    ],
)
@pytest.mark.parametrize("syntax", ["compact", "hermes"])
def test_a_familys_own_calls_are_read_and_those_in_its_reasoning_are_not(name, text, syntax):
    assert parse(f"{name}:{syntax}", text).calls == WANTED


def test_reasoning_tags_count_only_where_the_template_has_them():
    text = "[THINK]\nfinish()\n[/THINK]Hello"
    tokenizer = tokenizer_for(source("smollm2") + "{# [THINK] [/THINK] #}")
    reply, _ = ChatFormat(tokenizer).dialogue(TOOLS).parse(encode(tokenizer, text))
    assert (reply.calls, reply.reasoning, reply.text) == ((), "finish()", "Hello")
    assert parse("smollm2:compact", text).calls == (call("finish"),)


def test_hermes_calls_can_be_laid_over_any_template_and_stock_transformers_reads_them():
    tokenizer = tokenizer_for(source("smollm2"))
    chat = ChatFormat(tokenizer, tool_format="hermes")
    tokens, prompt = written(dialogue := chat.dialogue(TOOLS), Reply(calls=WANTED)), dialogue.open([user("?")])
    (read,) = tokenizer.parse_response(tokens, chat.response_template(), prefix=prompt)["tool_calls"]
    assert tokenizer.decode(tokens).startswith("<tool_call>") and dialogue.parse(tokens)[0].calls == WANTED
    assert read["function"] == {"name": "search", "arguments": WANTED[0].arguments}

import keyword

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drillyard.core.episode import Reply
from drillyard.engine.chat.compact import COMPACT
from drillyard.engine.chat.native import NATIVE
from drillyard.engine.chat.syntax import read_reply
from tests.engine.chat.kit import OPENING, call, load, parse, result, schema, written

TEXT = {"type": "string"}


def test_tools_take_one_short_line_each():
    ticket = schema("create_ticket", "Open a\n  ticket.", ["service"], service=TEXT, title=TEXT)
    page = schema(
        "page",
        "",
        ["level"],
        level={"$ref": "#/$defs/Level"},
        who={"type": "array", "items": TEXT, "description": "Handles."},
        after={"anyOf": [{"type": "integer"}, {"type": "null"}]},
        at={"type": "object", "properties": {"items": {"type": ["number", "null"]}}, "required": ["items"]},
    )
    page["function"]["parameters"]["$defs"] = {"Level": {"type": "string", "enum": ["low", "high"]}}
    chat, tokenizer = load("smollm2:compact")
    assert tokenizer.decode(chat.dialogue([ticket, page, schema("finish")]).open(OPENING)).startswith(
        "<|im_start|>system\nBe brief.\n"
        "create_ticket(service, title?): Open a ticket.\n"
        'page(level: "low"|"high", who?: list[str], after?: int, at?: {items: float}) [who: Handles.]\n'
        "finish()\n"
        'Call a tool on its own line: name(arg="value")<|im_end|>'
    )


def test_a_recursive_schema_is_listed():
    tool = schema("walk", node={"$ref": "#/$defs/Node"})
    tool["function"]["parameters"]["$defs"] = {"Node": {"properties": {"next": {"$ref": "#/$defs/Node"}}}}
    assert load("smollm2:compact")[0].dialogue([tool]).open(OPENING)


def test_results_come_back_as_one_user_message():
    chat, tokenizer = load("smollm2:compact")
    tokens = chat.dialogue([]).follow([tokenizer.eos_token_id], Reply(), [result("A"), result("B")])
    assert tokenizer.decode(tokens) == "\n<|im_start|>user\nA\nB<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("search('a', 2)", {"query": "a", "limit": 2}),
        ('  search("a == b", limit = -2,);\r', {"query": "a == b", "limit": -2}),
        ("search(query=[true, None, (1, 2), {'a': null}])", {"query": [True, None, [1, 2], {"a": None}]}),
        ('search(\n    query="a",\n    limit=2\n)', {"query": "a", "limit": 2}),
        ('search("""a "b"\n```\nfinish()\n""")', {"query": 'a "b"\n```\nfinish()\n'}),
        ('search("\\d+")', {"query": "\\d+"}),
        ('search(from="a", content-type="b")', {"from": "a", "content-type": "b"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_ways_to_write_a_call(text, arguments):
    assert parse("smollm2:compact", text) == Reply(calls=(call("search", **arguments),))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("search(query=cafe)", "cannot read query; put text in quotes"),
        ("search(query=print(1))", "cannot read query; put text in quotes"),
        ("search({1, 2})", "cannot read query; put text in quotes"),
        ("search(1, 2, 3)", "too many arguments"),
        ("search(1, query=2)", "query is given twice"),
        ('search("a"]', "the call does not end with )"),
        ("finish() finish()", "put each call on its own line"),
    ],
)
def test_a_broken_call_to_a_known_tool_is_an_error(text, error):
    assert [read.error for read in parse("smollm2:compact", text).calls] == [error]


@pytest.mark.parametrize(
    "text",
    [
        "I will call finish() soon.",
        "note(this is prose)",
        "f(2) is 4",
        "```python\nfinish()\n```",
        "````\n```\nfinish()\n```\n````",
        "~~~\nfinish()",
    ],
)
def test_prose_and_fenced_code_are_text(text):
    assert parse("smollm2:compact", text) == Reply(text=text)


@pytest.mark.parametrize("before", ["```\nx\n```", "```x```", "note(it's"])
def test_a_call_after_code_or_prose_runs(before):
    assert parse("smollm2:compact", f"{before}\nfinish()") == Reply(text=before, calls=(call("finish"),))


_names = st.sampled_from([*keyword.kwlist, "x", "meta.read_runbook", "get-page", "größe"])
_texts = st.text() | st.text("\"'\\\n()[],=` <>/think")
_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_texts, inner, max_size=3),
    max_leaves=6,
)
_calls = st.builds(lambda name, given: call(name, **given), _names, st.dictionaries(_names, _values, max_size=3))


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(_calls, min_size=1, max_size=3))
def test_writing_then_reading_gives_the_same_calls(calls):
    dialogue = load("smollm2:compact")[0].dialogue([schema(each.name) for each in calls])
    assert dialogue.parse(written(dialogue, Reply(calls=tuple(calls))))[0] == Reply(calls=tuple(calls))


_SCRAPS = ["f(", "<tool_call>", "</tool_call>", "<function=f>", "<parameter=a>", "</parameter>", '{"name"', '"""']
_SCRAPS += ["<think>", "</think>", "<|python_tag|>", "```", "a=", "\0", *"(){}[]\"'\\\n:,;1-"]


@settings(deadline=None, derandomize=True, database=None, max_examples=300)
@given(st.lists(st.sampled_from(_SCRAPS), max_size=30).map("".join))
def test_no_text_makes_a_reader_raise(text):
    for syntax in (*NATIVE, COMPACT):
        read_reply(text, syntax, {"f": {"a": {}}})

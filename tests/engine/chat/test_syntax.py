"""What every call syntax must do, then what is particular to the native ones."""

import json
import time

import pytest

from drillyard.core.call_shapes import call_shapes, with_misshapen_call
from drillyard.core.episode import Reply
from drillyard.engine.chat.compact import COMPACT
from drillyard.engine.chat.native import NATIVE
from drillyard.engine.chat.syntax import read_reply
from tests.engine.chat.kit import call, parse, schema

# For each template, a call to `search` with a hole for its `limit`.
SEARCH = {
    "qwen2_5": '<tool_call>\n{"name": "search", "arguments": {"limit": %s}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=search>\n<parameter=limit>\n%s\n</parameter>\n</function>\n</tool_call>",
    "llama3_1": '{"name": "search", "parameters": {"limit": %s}}',
    "smollm2:compact": "search(limit=%s)",
}
each_syntax = pytest.mark.parametrize("name", SEARCH)


def search(name, limit=1):
    return SEARCH[name] % limit


def unfinished(name):
    return SEARCH[name].partition("%s")[0] + "12"


@pytest.mark.parametrize("body", ["{}", "[]", "", '{"name": "search", "arguments": {', '{"name": 3}', "search()"])
def test_an_unreadable_body_is_a_short_error(body):
    for reply in (parse("qwen2_5", f"<tool_call>{body}</tool_call>"), parse("llama3_1", f"<|python_tag|>{body}")):
        (broken,) = reply.calls
        assert 0 < len(broken.error) < 80


@each_syntax
@pytest.mark.parametrize("tool", ["fly", "reset"])
def test_an_unknown_tool_is_passed_on_for_the_session_to_refuse(name, tool):
    assert parse(name, search(name).replace("search", tool)).calls == (call(tool, limit=1),)


@each_syntax
@pytest.mark.parametrize("value", ["[" * 5000, "[" * 200 + "]" * 200, "9" * 5000, "0x" + "f" * 5000, "1e999", "NaN"])
def test_extreme_values_neither_raise_nor_reach_the_logs(name, value):
    (read,) = parse(name, search(name, value)).calls
    assert read.error or read.arguments == {"limit": value}


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "smollm2:compact"])
def test_arguments_are_passed_on_as_written(name):
    assert parse(name, search(name, '"3"')).calls == (call("search", limit="3"),)
    assert parse(name, search(name, '"\\ud800"')).calls[0].error


def test_arguments_in_a_json_string_are_left_for_the_tool_to_decode():
    body = json.dumps({"name": "search", "arguments": '{"limit": 3}'})
    assert parse("qwen2_5", f"<tool_call>{body}</tool_call>").calls[0].arguments == '{"limit": 3}'


@each_syntax
@pytest.mark.parametrize("fault", ["unfinished", "open string", "garbled"])
def test_valid_broken_and_valid_stay_in_order(name, fault):
    broken = {
        "unfinished": unfinished(name),
        "open string": unfinished(name) + '"x',
        "garbled": search(name, "1 2").replace("</parameter>", ""),
    }[fault]
    first, second, third = parse(name, "\n".join([search(name, 1), broken, search(name, 3)])).calls
    assert (first, third) == (call("search", limit=1), call("search", limit=3))
    assert second.error


@each_syntax
def test_forty_whole_calls_and_a_cut_one(name):
    text = "\n".join([*(search(name, number) for number in range(40)), unfinished(name)])
    *whole, last = parse(name, text, cut=True).calls
    assert whole == [call("search", limit=number) for number in range(40)]
    assert last.error


@pytest.mark.parametrize("syntax", [*NATIVE, COMPACT], ids=lambda syntax: syntax.name)
def test_reading_is_linear(syntax):
    pieces = ["<tool_call>", '<tool_call>"</tool_call>', "<tool_call><function=f><parameter=a>", '{"name"', '\\"']
    pieces += [" ", "\n", "a", "`", "```\n", "f(\n", 'g("""\n', "f(1,", "}; ", "<think>", "</think>", "{ "]
    for start in ("", "f("):
        for piece in pieces:
            text = start + piece * (60_000 // len(piece))
            began = time.process_time()
            with_misshapen_call(read_reply(text, syntax, {"f": {"a": {}}}), call_shapes(["f"]))
            assert time.process_time() - began < 4, piece  # Quadratic time would be minutes.


@each_syntax
def test_calls_inside_reasoning_do_not_run(name):
    thought = f"Perhaps\n{search(name, 1)}"
    expected = Reply(calls=(call("search", limit=2),), reasoning=thought)
    assert parse(name, f"<think>{thought}</think>{search(name, 2)}") == expected
    assert parse(name, f"{thought}\n</think>\n{search(name, 2)}") == expected
    assert parse(name, f"Hm. <think>{thought}", cut=True) == Reply(text="Hm.", reasoning=thought)


@each_syntax
def test_tags_inside_an_argument_belong_to_it(name):
    query = "<think> a </think> </tool_call> <tool_call> }) b"
    text = search(name, query if name == "qwen3_coder" else json.dumps(query)).replace("limit", "query")
    assert parse(name, text) == Reply(calls=(call("search", query=query),))


@each_syntax
def test_prose_is_kept_and_with_no_tools_everything_is_prose(name):
    text = f"Let me look.\n{search(name)}"
    assert parse(name, text) == Reply(text="Let me look.", calls=(call("search", limit=1),))
    assert parse(name, text, tools=[]) == Reply(text=text)


@pytest.mark.parametrize("name", [*SEARCH, "smollm2"])
@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "search", "arguments": {"limit": 1}',
        '<tool_call {"name": "fly"}',
        '{"name": "search", "arguments": {"limit": }}\n</tool_call>',
        '```json\n{\n  "name": "fly",\n  "arguments": {"to": \n```',
        "Sure: {'name': 'search', 'arguments': {}}",
        "<function=search>\n<parameter=limit>",
        "[search(limit=1)]",
        'fly(to="Par',
        "<|python_tag|>search",
    ],
)
def test_text_shaped_like_a_call_is_a_call_with_an_error(name, text):
    reply = parse(name, f"Let me look.\n{text}")
    assert reply.calls and all(made.error for made in reply.calls)
    assert reply.text.startswith("Let me look.") and "search" not in reply.text and "fly" not in reply.text


@pytest.mark.parametrize("name", [*SEARCH, "smollm2"])
@pytest.mark.parametrize(
    "text",
    ["I cannot search (sorry).", '{"name": "Ada", "age": 36}', "```python\nsearch(limit=1)\n```", "Use search()."],
)
def test_text_that_only_mentions_a_tool_stays_text(name, text):
    assert parse(name, text) == Reply(text=text)


@pytest.mark.parametrize("separator", ["", ";", "; ", ", ", "\n", ";\n"])
@pytest.mark.parametrize("tag", ["", "<|python_tag|>"])
def test_llama_calls_with_any_separator(tag, separator):
    text = tag + separator.join([search("llama3_1", 1), search("llama3_1", 2)])
    assert parse("llama3_1", text).calls == (call("search", limit=1), call("search", limit=2))


def test_llama_json_that_is_an_answer_stays_text():
    assert parse("llama3_1", '{"name": "Ada", "age": 36}') == Reply(text='{"name": "Ada", "age": 36}')


def test_xml_values_take_their_types_from_the_schema():
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    tools = [schema("f", code={"type": "string"}, ids={"type": "array"}, on={"type": "boolean"}, note=optional)]
    values = {"code": "  [1]\n", "ids": "[1]", "on": "True", "note": "None"}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    reply = parse("qwen3_coder", f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>", tools=tools)
    assert reply.calls == (call("f", code="  [1]\n", ids=[1], on=True, note=None),)

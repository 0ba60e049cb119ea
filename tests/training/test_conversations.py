"""A demonstration teaches what its author meant, whoever logged it."""

import json

import pytest

from drillyard.core.errors import InputError
from drillyard.training.demonstrations import read_demonstrations
from tests.engine.chat.kit import TOOLS, load, user

ASK, DONE = user("Where?"), {"role": "assistant", "content": "There."}
CALL = {"name": "search", "arguments": '{"query": "tea"}'}


def said(role, content=None, **more):
    return {"role": role, "content": content, **more}


def calling(name, arguments):
    return said("assistant", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def taught(tmp_path, text):
    (tmp_path / "shown.jsonl").write_text(text)
    (item,) = read_demonstrations(tmp_path / "shown.jsonl", TOOLS, "")
    tokens, own = load("qwen3")[0].dialogue(item.tools).demonstration(item.messages)
    decode = load("qwen3")[1].decode
    return decode(tokens), decode([token for token, mine in zip(tokens, own, strict=True) if mine])


CLEAN = [said("system", "Be brief."), ASK, calling(**CALL), said("tool", "Page 7"), DONE]
USE = {"type": "tool_use", "id": "a", "name": "search", "input": {"query": "tea"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Page 7"}]}
SHARED = [("system", "Be brief."), ("human", "Where?"), ("function_call", json.dumps(CALL)), ("observation", "Page 7")]
LOGS = {
    "functions": [
        said("developer", "Be brief."),
        ASK,
        said("assistant", function_call=CALL),
        said("function", "Page 7"),
        DONE,
    ],
    "anthropic": {"system": "Be brief.", "messages": [ASK, said("assistant", [USE]), said("user", [RESULT]), DONE]},
    "sharegpt": {"conversations": [{"from": who, "value": text} for who, text in (*SHARED, ("gpt", "There."))]},
    "padded": [*CLEAN[:2], calling("search", {"query": "tea", "limit": None, "other": None}), *CLEAN[3:]],
    "tagged": [*CLEAN[:2], said("assistant", f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"), *CLEAN[3:]],
    "completion": {"system_prompt": "Be brief.", "messages": CLEAN[1:-1], "completion": "There."},
    "array": [{"messages": CLEAN}],
}


@pytest.mark.parametrize("name", LOGS)
def test_every_log_teaches_the_same_tokens(tmp_path, name):
    wanted = taught(tmp_path, json.dumps({"messages": CLEAN}))
    assert taught(tmp_path, json.dumps(LOGS[name], indent=2)) == wanted and '"query": "tea"' in wanted[1]


def test_a_turn_of_no_weight_is_only_context(tmp_path):
    whole, trained = taught(tmp_path, json.dumps([ASK, calling("fly", "{}") | {"weight": 0}, said("tool", "No"), DONE]))
    assert "fly" in whole and "fly" not in trained and "There." in trained


@pytest.mark.parametrize(
    ("message", "why"),
    [
        (calling("serch", "{}"), "no tool 'serch'. Did you mean 'search'"),
        (calling("search", '{"query": "a", "page": 2}'), "no argument 'page'"),
        (calling("search", '{"query": '), "not a valid JSON object"),
        (calling("search", '{"query": "a", "limit": "many"}'), "not of type 'integer'"),
        (calling("search", "{}"), "required"),
        (said("assistant", [{"type": "document"}]), "not text, an image, a call or a result"),
        (said("assistant", "Hm", audio={"id": "a"}), "'audio', which is not understood"),
        (said("assistant"), "neither text nor a call"),
    ],
)
def test_a_turn_that_would_teach_a_mistake_is_named_by_line(tmp_path, message, why):
    with pytest.raises(InputError, match=f"line 2: .*{why}"):
        taught(tmp_path, f"{json.dumps(CLEAN)}\n{json.dumps([ASK, message])}")

"""Every key that takes data reads every layout and file alike, or refuses the row by its place."""

import csv
import gzip
import io
import json
from random import Random

import pytest
from jsonschema import Draft202012Validator
from PIL import Image

from drillyard.core.episode import text_of
from drillyard.core.errors import InputError
from drillyard.core.images import mark
from drillyard.envs.calls.env import Calls
from drillyard.envs.logs import read_log
from drillyard.envs.schemas import plainly_fits
from drillyard.training.demonstrations import read_demonstrations
from drillyard.training.pairs import read_pairs
from tests.interop.trl.kit import load_rows

KEYS = ("train_dataset", "eval_dataset", "warmup.data", "dpo.data", "dpo.eval_data", "data", "eval_data")
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}}}
FUNCTION = {"name": "search", "description": "Find.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "search", "arguments": '{"query": "thé"}'}
RED = Image.new("RGB", (8, 8), "red")


def said(role, content=None, **more):
    return {"role": role, "content": content, **more}


def answered(key, row):
    """With the columns that `key` needs beside a prompt."""
    if key.startswith("dpo"):
        return row | {"chosen": "The answer is yes", "rejected": "The answer is no"}
    return row if key.endswith("dataset") else row | {"completion": "Yes"}


def shown(key, path):
    """What the model sees of the last row before it answers: (role, text, calls) for each message, and the tools."""
    if key.endswith("dataset"):
        row = load_rows(key, str(path), need_prompt=True)[-1]
        prompt, tools = row["prompt"], row.get("tools") or []
        if isinstance(prompt, str):
            prompt = [*([said("system", row["system"])] if row.get("system") else []), said("user", prompt)]
    elif key.startswith("dpo"):
        pair = read_pairs(key, str(path), ())[-1]
        prompt, tools = [said("user", pair.prompt)] if isinstance(pair.prompt, str) else pair.prompt, pair.tools
    elif key == "warmup.data":
        item = read_demonstrations(path, (), "")[-1]
        prompt, tools = item.messages[:-1], item.tools
    else:
        (other := path.with_name("other.jsonl")).write_text('{"prompt": "Other", "completion": "No"}')
        env = Calls(**{"data": other, "eval_data": other} | {key: path})
        prompt = env.reset(env.tasks("train" if key == "data" else "eval")[-1])
        tools = [tool.schema() for tool in env.tools.values()]
    return [(m["role"], text_of(m), [c["function"] for c in m.get("tool_calls", ())]) for m in prompt], list(tools)


def table(rows, write=json.dumps, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows({k: v if isinstance(v, str) else write(v) for k, v in row.items()} for row in rows)
    return text.getvalue()


def lines(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


FILES = {
    "a.jsonl": lambda rows: lines(rows).encode(),
    "windows.jsonl": lambda rows: f"\n{lines(rows)}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "a.jsonl.gz": lambda rows: gzip.compress(lines(rows).encode()),
    "a.json": lambda rows: json.dumps(rows, indent=2).encode("utf-16"),
    "a.csv": lambda rows: table(rows).encode(),
    "pandas.csv": lambda rows: table(rows, write=repr, delimiter=";").encode(),
    "a.tsv": lambda rows: table(rows, delimiter="\t").encode(),
}


def saved(folder, key, rows, name="a.jsonl"):
    RED.save(folder / "red.png")
    (folder / name).write_bytes(FILES[name]([answered(key, row) for row in rows]))
    return folder / name


SYSTEM, ASK = ("system", "Be brief.", []), ("user", "Où?", [])
PLAIN = ([SYSTEM, ASK], [])
CALLED = [("assistant", "", [{"name": "search", "arguments": {"query": "thé"}}]), ("tool", "Page 7", [])]
AGENT = ([SYSTEM, ASK, *CALLED], [TOOL])
EARLIER = ([("user", "Hi", []), ("assistant", "Hello", []), ASK], [])
OPENAI = [
    said("developer", "Be brief."),
    said("user", [{"type": "text", "text": "Où?"}]),
    said("assistant", refusal=None, tool_calls=[{"id": "a", "type": "function", "function": CALL}]),
    said("tool", "Page 7", tool_call_id="a"),
]
PADDED = said("assistant", tool_calls=[{"name": "search", "arguments": {"query": "thé", "limit": None, "x": None}}])
LAYOUTS = {
    "prompt": ({"prompt": "Où?"}, ([ASK], [])),
    "capitals": ({"Prompt": "Où?", "System Prompt": "Be brief."}, PLAIN),
    "question": ({"system": "Be brief.", "question": "Où?"}, PLAIN),
    "empty system": ({"system": "", "question": "Où?"}, ([ASK], [])),
    "alpaca": ({"instruction": "Say", "input": "Où?"}, ([("user", "Say\n\nOù?", [])], [])),
    "input": ({"input": "Où?"}, ([ASK], [])),
    "history": ({"prompt": "Où?", "history": [["Hi", "Hello"]]}, EARLIER),
    "history as messages": ({"query": "Où?", "history": [said("user", "Hi"), said("assistant", "Hello")]}, EARLIER),
    "openai": ({"messages": OPENAI, "tools": [TOOL]}, AGENT),
    "openai as prompt": ({"prompt": OPENAI, "Tools": [TOOL]}, AGENT),
    "json strings": ({"messages": json.dumps(OPENAI), "tools": json.dumps([TOOL])}, AGENT),
    "request": ({"id": 1, "request": {"model": "m", "messages": OPENAI, "functions": [FUNCTION]}}, AGENT),
    "padded": ({"messages": [*OPENAI[:2], PADDED, OPENAI[3]], "tools": [FUNCTION | {"strict": None}]}, AGENT),
    "anthropic": (
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "tools": [{"name": "search", "description": "Find.", "input_schema": SCHEMA}],
            "messages": [
                said("user", "Où?"),
                said("assistant", [{"type": "tool_use", "id": "a", "name": "search", "input": {"query": "thé"}}]),
                said("user", [{"type": "tool_result", "tool_use_id": "a", "content": "Page 7"}]),
            ],
        },
        AGENT,
    ),
    "sharegpt": (
        {
            "system": "Be brief.",
            "tools": json.dumps([FUNCTION]),
            "conversations": [
                {"from": "human", "value": "Où?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "Page 7"},
            ],
        },
        AGENT,
    ),
    "responses": (
        {
            "instructions": "Be brief.",
            "tools": [{"type": "function", **FUNCTION}],
            "input": [
                said("user", [{"type": "input_text", "text": "Où?"}]),
                {"type": "reasoning", "summary": []},
                {"type": "function_call", "call_id": "a", **CALL},
                {"type": "function_call_output", "call_id": "a", "output": "Page 7"},
            ],
        },
        AGENT,
    ),
    "image": ({"prompt": "Où?", "image": "red.png"}, ([("user", f"{mark(RED)}Où?", [])], [])),
    "image marks": ({"prompt": "Is <image> red?", "images": ["red.png"]}, ([("user", f"Is {mark(RED)} red?", [])], [])),
    "image parts": (
        {"messages": [said("user", [{"type": "text", "text": "Is"}, {"type": "image"}])], "images": ["red.png"]},
        ([("user", f"Is{mark(RED)}", [])], []),
    ),
    "code called functions": ({"prompt": "Où?", "functions": ["f", "g"]}, ([ASK], [])),
    "text called image": ({"prompt": "Où?", "image": "python:3.11"}, ([ASK], [])),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_key_reads_every_layout_from_every_file(tmp_path, layout):
    row, meant = LAYOUTS[layout]
    for key in KEYS:
        for name in FILES:
            assert shown(key, saved(tmp_path, key, [row], name)) == meant, (key, name)


@pytest.mark.parametrize("key", KEYS)
def test_every_key_reads_parquet(tmp_path, key):
    import pyarrow.parquet

    row, meant = LAYOUTS["padded"]
    row = answered(key, row | {"messages": [said("system", "Be brief."), said("user", "Où?"), *row["messages"][2:]]})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert shown(key, tmp_path / "a.parquet") == meant


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": [said("user")]}, "the prompt is empty"),
        ({"prompt": ["a", "b"]}, "is a list of texts"),
        ({"prompt": "a", "system": {"text": "b"}}, "a system message has the part"),
        ({"prompt": "a", "history": "We met."}, "`history` must be"),
        ({"prompt": "a", "tools": ["search"]}, "`tools` must be"),
        ({"prompt": "a", "tools": [FUNCTION, FUNCTION | {"description": "Lose."}]}, "two different tools"),
        ({"prompt": "a", "image": "blue.png"}, "an image cannot be read"),
        ({"prompt": "<image> <image>", "images": ["red.png"]}, "2 places for an image, and the row has 1"),
        ({"prompt": [said("narrator", "a")]}, "needs a role"),
        ({"prompt": [said("user", "a", audio="b")]}, "'audio', which is not understood"),
    ],
)
def test_every_key_names_a_bad_row(tmp_path, row, why):
    for key in KEYS:
        with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{why}"):
            shown(key, saved(tmp_path, key, [{"prompt": "Fine"}, row]))


@pytest.mark.parametrize("key", KEYS)
def test_a_question_that_is_not_shown_is_named(tmp_path, caplog, key):
    assert shown(key, saved(tmp_path, key, [{"prompt": "Say: Où?", "question": "Où?"}])) and not caplog.text
    path = saved(tmp_path, key, [{"prompt": "Say", "question": "Où?"}])
    if key.endswith("dataset"):  # As in TRL, it is there for the reward.
        assert load_rows(key, str(path), need_prompt=True) == [{"prompt": "Say", "question": "Où?"}]
        assert "line 1: the text of 'question' is not in the prompt" in caplog.text
    else:
        with pytest.raises(InputError, match="line 1: the text of 'question' is not in the"):
            shown(key, path)


@pytest.mark.parametrize("key", [key for key in KEYS if "." in key or key.endswith("dataset")])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_questions_choices_are_not_dropped_without_a_word(tmp_path, caplog, key, name):
    assert shown(key, saved(tmp_path, key, [{"question": "Où?", "choices": ["Oslo", "Rome"]}], name)) == ([ASK], [])
    assert "'choices'" in caplog.text


def test_neither_choices_nor_several_answers_are_joined_into_the_reply(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(lines([{"question": "Où?", "choices": ["Oslo", "Rome"], "answer": "B"}]))
    assert read_log(path)[0].messages[-1] == said("assistant", "B")
    path.write_text(lines([{"question": "Où?", "answer": ["Rome", "Roma"]}]))
    with pytest.raises(InputError, match=r"line 1: .* is a list of texts"):
        read_log(path)


def test_a_pair_does_not_lose_a_question_under_an_unknown_name(tmp_path):
    with pytest.raises(InputError, match="If 'frage' holds it"):
        shown("dpo.data", saved(tmp_path, "dpo.data", [{"frage": "Wo?"}]))
    with pytest.raises(InputError, match="'Prompt' is empty"):
        shown("dpo.data", saved(tmp_path, "dpo.data", [{"Prompt": ""}]))
    assert shown("dpo.data", saved(tmp_path, "dpo.data", [{"id": "a"}])) == ([("user", "The answer is", [])], [])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), (1, -1), ("True", "FALSE")])
def test_a_reply_that_is_labelled_bad_is_not_imitated(tmp_path, name, good, bad):
    for column in ("label", "kto_tag", "weight"):
        with pytest.raises(InputError, match=f"line [23]: '{column}' is"):
            read_log(saved(tmp_path, "data", [{"prompt": "a", column: good}, {"prompt": "b", column: bad}], name))
    assert len(read_log(saved(tmp_path, "data", [{"prompt": "a", "label": n} for n in range(3)], name))) == 3


REPLY = said("assistant", tool_calls=[{"id": "b", "type": "function", "function": CALL}], annotations=[])
CHOICES = {"id": "r", "choices": [{"index": 0, "message": REPLY, "finish_reason": "tool_calls"}]}
USE = {"type": "tool_use", "id": "b", "name": "search", "input": {"query": "thé"}}


@pytest.mark.parametrize(
    "reply",
    [
        {"response": CHOICES},
        {"response": json.dumps(CHOICES)},
        {"response": {"status_code": 200, "body": CHOICES}},
        {"response_obj": CHOICES},
        {"choices": CHOICES["choices"]},
        {"output": REPLY},
        {"completion": [REPLY]},
        {"response": said("assistant", [USE], type="message", stop_reason="tool_use")},
        {"response": {"object": "response", "output": [{"type": "function_call", "call_id": "b", **CALL}]}},
    ],
)
def test_a_logged_response_is_the_last_turn_and_other_columns_are_kept(tmp_path, reply):
    (tmp_path / "a.jsonl").write_text(lines([{"messages": OPENAI, "tools": [TOOL], "category": "x", **reply}]))
    (found,) = read_log(tmp_path / "a.jsonl")
    assert len(found.messages) == 5 and found.columns == {"category": "x"}
    assert [call["function"] for call in found.messages[-1]["tool_calls"]] == CALLED[0][2]


def test_a_result_has_the_name_of_the_latest_call_with_its_id(tmp_path):
    turns = [said("user", "Go")]
    for name in ("first", "second"):
        turns += [said("assistant", tool_calls=[{"id": "0", "name": name}]), said("tool", [], tool_call_id="0")]
    (tmp_path / "a.jsonl").write_text(lines([{"messages": turns, "tools": [{"name": "first"}, {"name": "second"}]}]))
    results = [(m["name"], m["content"]) for m in read_log(tmp_path / "a.jsonl")[0].messages[2::2]]
    assert results == [("first", "[]"), ("second", "[]")]


def test_the_lines_of_a_log_share_equal_tools(tmp_path):
    first, second = read_log(saved(tmp_path, "data", [{"prompt": p, "tools": [TOOL]} for p in "ab"]))
    assert first.tools[0] is second.tools[0]


def test_the_quick_check_of_a_call_accepts_only_what_jsonschema_does():
    rng, fitted = Random(0), 0

    def schema(depth):
        kind = rng.choice(["string", "integer", "number", "boolean", "null", *(["array", "object"] * depth)])
        limits = [{"enum": ["a", 1]}, {"minimum": 1}, {"maximum": 1}, {"maxLength": 0}, {"nullable": True}, {}, {}]
        inner = {"items": schema(depth - 1)} if kind == "array" else {}
        if kind == "object":
            inner = {"properties": {"a": schema(depth - 1)}, "required": rng.sample("ab", rng.randrange(2))}
        return {"type": kind} | inner | rng.choice(limits)

    def value(depth):
        nested = [[value(depth - 1)], {rng.choice("ab"): value(depth - 1)}] * 2 if depth else []
        return rng.choice(["a", "b", 0, 1, 2, 1.5, True, None, [], {}, *nested])

    for _ in range(5000):
        if plainly_fits(made := schema(2), given := value(2)):
            fitted += 1
            Draft202012Validator(made).validate(given)
    assert fitted > 200

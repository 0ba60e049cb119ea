import json
from functools import partial
from itertools import groupby
from pathlib import Path

import pytest

from drillyard.core.errors import InputError
from drillyard.envs.calls.env import Calls
from drillyard.envs.logs import read_log
from drillyard.pipeline.held_out_data import split_conversations
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.training.demonstrations import read_demonstrations
from drillyard.training.draws import draw_tasks
from drillyard.training.samples import sample_of
from drillyard.training.settings import WarmupSettings
from drillyard.training.warmup import teacher_batches
from tests.cli.kit import drillyard
from tests.engine.chat.kit import load
from tests.envs.calls.kit import TOOLS, calls, chat, row, says, user, write
from tests.scripted import play, scripted_rollout

CHATS = [chat(number) for number in range(30)]


def towns(env, split):
    return [env.reset(task)[0]["content"] for task in env.tasks(split)]


def test_each_turn_is_a_task_and_whole_conversations_are_held_out(tmp_path):
    env = Calls(write(tmp_path / "log.jsonl", CHATS))
    assert [len(env.tasks(split)) for split in ("train", "eval")] == [54, 6]
    assert not set(towns(env, "train")) & set(towns(env, "eval"))
    assert len({task.cluster for task in env.tasks("eval")}) == 3
    assert [task.data["expects"] for task in env.tasks("eval")] == ["one call", "no call"] * 3
    assert {task.data["category"] for task in env.tasks("train")} == {"kind 0", "kind 1"}


def test_a_log_of_requests_in_any_order_gives_the_split_of_its_conversations(tmp_path):
    whole = Calls(write(tmp_path / "whole.jsonl", CHATS))
    requests = [each | {"messages": each["messages"][:end]} for each in CHATS for end in (2, 4)]
    growing = Calls(write(tmp_path / "requests.jsonl", reversed(requests)))
    for split in ("train", "eval"):
        assert sorted(towns(growing, split)) == sorted(towns(whole, split))


def test_a_conversation_stays_on_one_side_though_its_system_prompt_and_tools_change(tmp_path):
    def request(each, end):
        clock = {"role": "system", "content": f"It is 9:0{end}."}
        return each | {"messages": [clock, *each["messages"][:end]], "tools": each["tools"][: end // 2]}

    path = write(tmp_path / "log.jsonl", [request(each, end) for each in CHATS for end in (2, 4)])
    env = Calls(path)
    train, held_out = ({env.reset(task)[1]["content"] for task in env.tasks(split)} for split in ("train", "eval"))
    assert len(held_out) == 3 and not train & held_out
    sides = split_conversations(read_demonstrations(Path(path), [], ""), seed=0)
    train, held_out = ({item.messages[1]["content"] for item in side} for side in sides)
    assert len(held_out) == 3 and not train & held_out


def test_a_run_keeps_its_tasks_while_the_log_grows_and_the_next_run_reads_it_again(tmp_path):
    path = write(tmp_path / "log.jsonl", CHATS[:10])
    tasks = Calls(path).tasks("train")
    Path(path).write_text('{"messages": [{"ro', encoding="utf-8")
    assert all(Calls(path).reset(task) for task in tasks)
    assert len(Calls(write(Path(path), CHATS)).tasks("train")) == 54


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {}, "additionalProperties": {}},
        {"properties": {}, "patternProperties": {"^a": {}}},
        {"properties": {}, "oneOf": [{"properties": {"a": {}}}]},
        {"properties": {"a": {"type": "string", "nullable": True}}, "required": ["a"]},
    ],
)
def test_a_call_that_its_schema_allows_is_read(tmp_path, schema):
    made = {"a": None if "required" in schema else 1}
    line = row(user("?"), calls(("f", made)), tools=[{"name": "f", "parameters": schema}])
    [read] = read_log(Path(write(tmp_path / "log.jsonl", [line])))
    assert read.messages[-1]["tool_calls"][0]["function"]["arguments"] == made


def test_calls_in_a_column_of_their_own_are_the_reply(tmp_path):
    line = {"prompt": "Time?", "completion": "Looking.", "tool_calls": calls(("clock", {}))["tool_calls"]}
    [task] = Calls(eval_data=write(tmp_path / "log.jsonl", [line | {"tools": TOOLS}])).tasks("eval")
    assert task.data["expects"] == "one call"


def test_a_request_that_is_held_out_is_not_trained_on_whatever_its_answer(tmp_path, caplog):
    other_answer = row(CHATS[1]["messages"][0], says("Who knows?"))
    data = write(tmp_path / "log.jsonl", [*CHATS[:3], other_answer])
    env = Calls(data, write(tmp_path / "held.jsonl", [CHATS[1]]))
    assert set(towns(env, "train")) == {"Weather in Town 0?", "Weather in Town 2?"}
    assert "the same request is held out: 3" in caplog.text


def test_turns_that_cannot_be_tasks_are_counted(tmp_path, caplog):
    rows = [row(says("Hello."), user("Hi"), says("Yes?")), row(user("Oslo?"), says('weather(city="Oslo")'))]
    rows += [row(user("A"), says("a") | {"weight": 0}, user("B"), says("b"))]
    assert len(Calls(eval_data=write(tmp_path / "log.jsonl", rows)).tasks("eval")) == 2
    assert "speaks first" in caplog.text and "shaped like one: 1 (first at" in caplog.text


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (row(user("?"), calls(("wether", {}))), "no tool 'wether'"),
        (row(user("?"), calls(("weather", {"city": 3}))), "does not fit"),
        (row(user("?"), response={"choices": [{"message": says("So"), "finish_reason": "length"}]}), "cut off"),
        (chat(5) | {"instructions": "Be brief."}, "'instructions' is not in the conversation"),
        (chat(5) | {"accepted": {"city": ["x"]}}, "`accepted` must list an object for each of the 1 calls"),
        (chat(5) | {"accepted": [{"city": "x"}]}, "`accepted` must list"),
        (chat(5) | {"Accepted": [{"citty": ["x"]}]}, "'citty', which weather does not take"),
    ],
)
def test_a_bad_line_is_refused_by_number(tmp_path, bad, complaint):
    with pytest.raises(InputError, match=f"log.jsonl, line 3: .*{complaint}"):
        Calls(write(tmp_path / "log.jsonl", [*CHATS[:2], bad]))


def test_it_says_what_it_needs(tmp_path):
    with pytest.raises(InputError, match="needs a log"):
        Calls()
    with pytest.raises(InputError, match="one conversation"):
        Calls(write(tmp_path / "log.jsonl", CHATS[:1]))


def test_a_conversations_turns_are_drawn_together_and_every_task_once(tmp_path):
    tasks = Calls(write(tmp_path / "log.jsonl", CHATS)).tasks("train")
    drawn = [task for step in range(18) for task in draw_tasks(tasks, 6 * step, 6, seed=1)]
    first, second = drawn[:54], drawn[54:]
    assert set(first) == set(second) == set(tasks) and first != second
    assert len(list(groupby(task.cluster for task in first))) == 27


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "llama3_2"])
def test_warm_up_trains_on_the_tasks_own_turn_after_the_prompt_that_a_rollout_gets(tmp_path, template):
    log = [
        row(
            *([says("Hey.")] if template == "smollm2" else []),
            user("Hi"),
            says("Hello."),
            user("Oslo?"),
            calls(("weather", {"city": "Oslo"})),
        )
    ]
    env = partial(Calls, eval_data=write(tmp_path / "log.jsonl", log))
    (format_, tokenizer), task = load(template), env().tasks("eval")[1]
    teacher, one = Rollout(make_env=env, policy=ScriptedPolicy("oracle")), WarmupSettings(steps=1, episodes_per_step=1)
    (shown,) = teacher_batches(teacher, [task], format_, one, 9999, 0)(1).samples
    written = [shown.tokens[target] for target in shown.targets]
    episode = play(scripted_rollout(env, tokenizer, [written], chat=format_), task)
    assert "Hello" not in tokenizer.decode(written) and episode.score.solved and sample_of(episode) == shown


def test_a_log_is_evaluated_and_played_from_the_command_line(tmp_path):
    two = row(*CHATS[0]["messages"][:3], calls(("weather", {"city": "Oslo"}), ("clock", {})))
    two["messages"][1] = two["messages"][1] | {"weight": 0}
    log = f"eval_data={write(tmp_path / 'log.jsonl', [two])}"
    evaluated = drillyard("eval", "calls", "-e", log, "--policy", "oracle", "--episodes", "all", "--json")
    [result] = json.loads(evaluated.stdout)["results"]
    assert (result["episodes"], result["solved"]["mean"]) == (1, 1)
    shown = drillyard("play", "calls", "-e", log, stdin='```\nclock()\nweather(city="Oslo")\n```\n').stdout
    assert "weather(city, days?: integer" in shown and '> weather(city="Town 0")' in shown and "solved: yes" in shown

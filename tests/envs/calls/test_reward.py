from functools import partial
from itertools import permutations

import pytest

from drillyard.envs.calls.env import Calls
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from tests.engine.chat.kit import load
from tests.envs.calls.kit import TOOLS, calls, row, says, user, write
from tests.scripted import play, scripted_rollout

OSLO = ("weather", {"city": "Oslo", "days": 3})


def tagged(*made):
    functions = (call["function"] for call in calls(*made)["tool_calls"])
    return "\n".join(
        f'<tool_call>\n{{"name": "{f["name"]}", "arguments": {f["arguments"]}}}\n</tool_call>' for f in functions
    )


@pytest.fixture
def answer(tmp_path):
    def played(logged, written, end="<|im_end|>", **columns):
        env = partial(Calls, eval_data=write(tmp_path / "log.jsonl", [row(user("Well?"), logged, **columns)]))
        chat, tokenizer = load("smollm2")
        return play(scripted_rollout(env, tokenizer, [written + end], chat=chat), env().tasks("eval")[0])

    return played


@pytest.mark.parametrize(
    ("logged", "written", "solved"),
    [
        ({"days": 3}, {"days": 3.0}, True),
        ({"days": 3}, {"days": "3"}, False),
        ({"days": 1}, {"days": True}, False),
        ({"wind": True}, {"wind": 1}, False),
        ({"days": 1}, {}, True),
        ({}, {"days": 1}, True),
        ({}, {"days": 2}, False),
        ({}, {"wind": None}, True),
        ({}, {"wind": False}, False),
        ({}, {"invented": None}, False),
        ({"near": [1, 2.5]}, {"near": [1.0, 2.5]}, True),
        ({"near": [1, 2.5]}, {"near": [2.5, 1]}, False),
        ({"near": [1]}, {"near": [True]}, False),
        ({}, {"city": "oslo"}, False),
    ],
)
def test_arguments_are_compared_by_their_schema(answer, logged, written, solved):
    score = answer(calls(("weather", {"city": "Oslo"} | logged)), tagged(("weather", {"city": "Oslo"} | written))).score
    assert score.solved == solved == (score.reward == 1)


def test_calls_are_right_in_any_order_even_where_accepted_values_overlap(answer):
    logged = [("weather", {"city": "Oslo"}), ("weather", {"city": "Bergen"}), ("clock", {})]
    accepted = [{"city": ["Bergen", "Christiania"]}, {}, {}]
    for order in permutations([("weather", {"city": "Bergen"}), ("weather", {"city": "Christiania"}), ("clock", {})]):
        assert answer(calls(*logged), tagged(*order), accepted=accepted).score.solved


def test_an_accepted_null_lets_an_argument_be_left_out(answer):
    short = tagged(("weather", {"city": "Oslo"}))
    assert answer(calls(OSLO), short, accepted=[{"days": [None]}]).score.solved
    assert not answer(calls(OSLO), short, accepted=[{"days": [4]}]).score.solved


def test_the_nearer_a_turn_is_the_more_it_earns(answer):
    ladder = [
        "No idea.",
        tagged(("weather", {"city": "Rome", "days": 9})),
        tagged(("weather", {"city": "Oslo", "days": 9})),
        tagged(OSLO),
    ]
    rewards = [answer(calls(OSLO), written).score.reward for written in ladder]
    assert rewards == sorted(set(rewards)) and rewards[0] == 0 and rewards[-1] == 1
    assert 0 < answer(calls(OSLO), tagged(OSLO, OSLO)).score.reward < 0.5
    assert 0 < answer(calls(OSLO, ("clock", {})), tagged(OSLO)).score.reward < 0.5


@pytest.mark.parametrize(
    "written",
    [
        tagged(("unheard_of", {})),
        '<tool_call>\n{"name": "weather", "argu',
        'weather(city="Oslo")',
        "[get_time()]",
        'Let me see. search(query="x") should do.',
        '{"name": "weather", "arguments": {"city": "Oslo"}}',
        '```json\n{"tool": "weather", "parameters": {"city": "Oslo"}}\n```',
        "<function=weather>",
        '{"tool": "weather", "input": "Oslo"}',
        '{"tool": "other", "args": {"city": "Oslo"}}',
        "Action: weather\nAction Input: Oslo",
        'weather {"city": "Oslo"}',
        '<weather city="Oslo"/>',
        '```python\nweather("Oslo")\n```',
    ],
)
def test_nothing_shaped_like_a_call_passes_for_declining(answer, written):
    episode = answer(says("I cannot."), written)
    assert episode.score.reward == 0 and not episode.turns[0].well_formed


@pytest.mark.parametrize(
    "written",
    [
        "Sorry, I can't (not today).",
        "Which city's weather?",
        "2 + 2 = 4",
        "P(X=1) is 0.5",
        '{"name": "Ada"}',
        "Run:\n```python\nprint(1, end='')\n```",
    ],
)
def test_any_plain_reply_declines(answer, written):
    assert answer(says("I cannot."), written).score.solved


def test_a_call_earns_nothing_where_none_was_logged(answer):
    episode = answer(says("I cannot."), tagged(OSLO))
    assert episode.score.reward == 0 and episode.turns[0].well_formed


def test_a_right_call_earns_nothing_in_a_turn_that_is_malformed_or_cut_off(answer):
    assert answer(calls(OSLO), tagged(OSLO, ("unheard_of", {}))).score.reward == 0
    assert answer(calls(OSLO), tagged(OSLO), end="\n").score.reward == 0


def test_the_oracle_writes_arguments_in_the_order_of_the_schema_and_the_episode_keeps_its_tools(tmp_path):
    logged = calls(("weather", {"wind": True, "days": 2, "city": "Oslo"}), ("clock", {}))
    env = partial(Calls, eval_data=write(tmp_path / "log.jsonl", [row(user("Well?"), logged)]))
    episode = play(Rollout(make_env=env, policy=ScriptedPolicy("oracle")), env().tasks("eval")[0])
    assert episode.score.solved and list(episode.tools) == TOOLS
    assert [list(call.arguments) for call in episode.turns[0].reply.calls] == [["city", "days", "wind"], []]


def test_a_reply_that_is_cut_off_declines_only_where_the_logged_one_is_long(answer):
    assert not answer(says("No."), "word " * 30, end="").score.solved
    assert answer(says("word " * 40), "word " * 30, end="").score.solved


@pytest.mark.parametrize(
    ("field", "logged", "written", "solved"),
    [
        ({"type": "object"}, {"x": {"owner": None}}, {"x": {}}, False),
        ({"type": ["integer", "null"], "default": 5}, {"x": None}, {"x": 5}, False),
        ({"type": "integer", "nullable": True, "default": 5}, {"x": None}, {}, False),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None}, {"x": None}, {}, True),
        ({"$ref": "#/$defs/Unit", "default": "c"}, {"x": "c"}, {}, True),
        ({"allOf": [{"$ref": "#/$defs/Unit"}], "default": "c"}, {"x": "f"}, {}, False),
        ({"type": "object", "required": True, "properties": {"a": {}}}, {"x": {"a": 1}}, {"x": {"a": 1}}, True),
    ],
)
def test_null_and_left_out_mean_what_the_schema_says(answer, field, logged, written, solved):
    tools = [{"name": "set", "parameters": {"properties": {"x": field}, "$defs": {"Unit": {"enum": ["c", "f"]}}}}]
    assert answer(calls(("set", logged)), tagged(("set", written)), tools=tools).score.solved == solved

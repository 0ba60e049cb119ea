"""Servers built with openenv's own `create_app`, as environments."""

import json
from typing import Any, ClassVar

import pytest
from openenv.core.env_server import Observation

import drillyard
from drillyard.core.episode import Reply
from drillyard.core.errors import InputError
from drillyard.interop.sources import Source
from drillyard.pipeline import preflight
from drillyard.pipeline.recipe import Recipe
from drillyard.runs.folder import RunFolder
from tests.interop.openenv.kit import calling, play, results, serve
from tests.interop.openenv.peers import Adder, Letters, Picker, Plain, Unpaid, Unseeded, peer


def add(amount):
    return calling("step", kind="add", amount=amount)


@pytest.fixture(scope="module")
def adder():
    with peer(Adder, sessions=8) as host:
        yield host.url


@pytest.fixture(scope="module")
def letters():
    with peer(Letters, sessions=16) as host:
        yield host.url


@pytest.fixture(scope="module")
def picker():
    with peer(Picker, sessions=16) as host:
        yield host.url


def test_the_action_schema_becomes_a_tool(adder):
    (played,) = play(adder, calling("step", kind="fly"), add(2), add(3), system="Count.")
    (tool,) = [schema["function"] for schema in played.tools]
    assert (tool["name"], tool["description"]) == ("step", "Add to the total, or stop.")
    assert list(tool["parameters"]["properties"]) == ["kind", "amount"] and tool["parameters"]["required"] == ["kind"]
    assert [message["content"] for message in played.opening] == ["Count.", "Reach 5."]
    assert results(played) == ["Error: kind: Input should be 'add' or 'stop'", "Total 2", "Total 5"]
    assert [turn.well_formed for turn in played.turns] == [False, True, True] and played.score.solved


@pytest.mark.parametrize(
    ("amounts", "arguments", "reward"),
    [
        ([1, 1, 3], {}, 0.5),
        ([1, 1, 3], {"reward": "last"}, 1.0),
        ([1, 1], {}, -0.5),
        ([1, 1, 3], {"reset": {"final_only": True}}, 1.0),
        ([1, 1], {"reset": {"final_only": True}}, 0.0),
        ([1, 1], {"reset": {"final_only": True}, "unfinished_reward": -2}, -2.0),
        ([1, 1], {"unfinished_reward": -2}, -2.0),
        ([1, 1], {"unfinished_reward": 0, "reward": "last"}, 0.0),
        ([6, -1], {}, None),
        ([6, -1], {"reward": "last", "unfinished_reward": -2}, None),
        ([1, 13], {"unfinished_reward": -2}, None),
    ],
)
def test_rewards_by_step_or_at_the_end_and_a_missing_verdict_excluded(adder, amounts, arguments, reward):
    (played,) = play(adder, *map(add, amounts), **arguments)
    assert (played.score and played.score.reward) == reward


def test_a_reply_is_a_text_action_and_a_transcript_is_read_once(letters):
    (played,) = play(letters, Reply(text="ab"), calling("step", message="aB"))
    assert results(played) == ["Heard 1", "Heard 2"] and played.score.reward == 0.75


def test_mcp_tools_are_offered_and_their_errors_are_read_by_the_model(picker):
    (played,) = play(picker, calling("pick", digit="x"), calling("pick", digit=-1), calling("pick", digit=8))
    assert [schema["function"]["name"] for schema in played.tools] == ["pick"]
    assert played.tools[0]["function"]["parameters"]["properties"] == {"digit": {"type": "integer"}}
    assert played.opening[0]["content"] == "Pick 9" and played.score.reward == 0.5
    assert [turn.well_formed for turn in played.turns] == [False, True, True]
    assert "too low" in results(played)[1] and results(played)[2] == "Picked 8"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [({"max_turn": 3}, "Did you mean 'max_turns'"), ({"reward": "mean"}, "reward: "), ({"reset": {"seed": 1}}, "same")],
)
def test_bad_arguments_are_refused(adder, arguments, said):
    with pytest.raises(InputError, match=said):
        Source(adder, arguments)


def test_a_model_learns_from_a_plain_server(letters, tiny, tmp_path):
    grpo = {"steps": 12, "tasks_per_step": 2, "group_size": 8, "max_turn_tokens": 4, "learning_rate": 0.02}
    grpo |= {"grammar": False}
    run = RunFolder(
        drillyard.train(
            model=tiny(), env=letters, warmup={"steps": 0}, grpo=grpo, eval={"episodes": 16}, out=tmp_path
        ).folder
    )
    assert [row["errors"] for row in run.metrics()] == [0] * 12
    assert run.stages()[-1]["gain"]["reward"]["low"] > 0


def test_a_model_trains_on_an_mcp_server(picker, tiny, tmp_path):
    """A random model writes no calls, so it is first shown some, whatever the digit."""
    rows = [
        {"messages": [{"role": "user", "content": f"Pick {n % 10}"}, calling("pick", digit=n % 3 * 4).message()]}
        for n in range(30)
    ]
    (tmp_path / "calls.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = drillyard.train(
        model=tiny(),
        env=picker,
        env_args={"max_turns": 1, "unfinished_reward": 0},
        lora={"rank": 0},
        warmup={"steps": 60, "data": str(tmp_path / "calls.jsonl"), "learning_rate": 0.02},
        grpo={"steps": 2, "tasks_per_step": 2, "group_size": 6, "max_turn_tokens": 80},
        eval={"episodes": 0},
        out=tmp_path / "run",
    )
    steps = [row for row in RunFolder(done.folder).metrics() if row["kind"] == "grpo"]
    assert len(steps) == 2 and all(row["errors"] == 0 and row["reward"] > 0 and row["grad_norm"] > 0 for row in steps)


@pytest.mark.parametrize(
    ("env", "said"),
    [
        pytest.param(Unseeded, "ignore its seed, so the members of a group would play different tasks", id="unseeded"),
        pytest.param(Unpaid, "got a reward, so nothing could be learned", id="unpaid"),
    ],
)
def test_a_server_that_cannot_teach_is_refused_before_a_model_is_loaded(env, said, monkeypatch):
    monkeypatch.setattr(preflight, "_SURVEY_SECONDS", 600)  # However busy the machine is, the survey is whole.
    with peer(env) as host, pytest.raises(InputError, match=said):
        preflight.check_inputs(Recipe(model="unused", env=host.url))


def test_with_no_time_for_a_survey_one_whole_episode_is_enough(monkeypatch):
    monkeypatch.setattr(preflight, "_SURVEY_SECONDS", 0)
    with peer(Unpaid) as host:
        with pytest.raises(InputError, match="so nothing could be learned"):
            preflight.check_inputs(Recipe(model="unused", env=host.url))
        (played,) = play(host.url, calling("pick", digit=9), unfinished_reward=0)
        assert played.score is None and "reward is None" in played.error


class Echo(Plain):
    """Answers a step with the fields that the test has put in `said`."""

    said: ClassVar[dict] = {}

    class observation(Observation):
        solved: Any = None
        reward: Any = 1
        done: Any = True

    def reset(self):
        return self.observation(done=False)

    def step(self, action):
        return self.observation(**self.said)


def test_no_reward_or_verdict_is_invented_from_what_a_server_says():
    def played(source, **said):
        Echo.said = said
        return play(source, add(1))[0]

    with peer(Echo) as host:
        source = Source(host.url, {})
        for solved in (True, False, 1, 0, 1.0):
            assert played(source, solved=solved).score.solved == bool(solved)
        assert not played(source, solved=None).score.judged
        for field in ("solved", "done", "reward"):
            for value in ("False", "1", "", [], [True], {"a": 1}, *([0.5, 2] if field != "reward" else [])):
                excluded = played(source, **{field: value})
                assert excluded.score is None and field in excluded.error and repr(value) in excluded.error
        assert played(source, metadata={"solved": "yes"}).score is None
        assert played(Source(host.url, {"hide": "solved"}), solved=3).score.reward == 1


@pytest.mark.parametrize("player", ["oracle", "novice"])
def test_a_scripted_player_at_a_url_is_refused_with_advice_and_no_class_name(adder, letters, player):
    with serve("wordle") as ours:
        for url in (adder, letters, ours.url):
            with pytest.raises(InputError, match="`random`, a model or an endpoint") as refusal:
                drillyard.evaluate(url, player, episodes=1)
            assert type(Source(url, {}).probe).__name__ not in str(refusal.value)

"""`drillyard serve` at one end and Drillyard at the other."""

from dataclasses import replace

import pytest

import drillyard
from drillyard.core.episode import Reply, ToolCall
from drillyard.core.errors import InputError
from drillyard.envs.base import tools_of
from drillyard.interop.sources import Source
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from drillyard.runs.folder import RunFolder
from tests.interop.openenv.kit import SELF_CONTAINED, Moves, Tally, calling, play, serve
from tests.toys import BrokenGrader, Guess, Letters


def episode(source, index, policy, turns=None, split="eval"):
    """A served task's data is hidden, and is all that may differ."""
    rollout = Rollout(make_env=source.make_env, policy=policy, max_turns=turns)
    (played,) = rollout.episodes([(source.tasks(split)[index], 3)])
    return replace(played, task=replace(played.task, data={}))


@pytest.mark.parametrize("env", [*SELF_CONTAINED, "tests.interop.trl.kit:Lock"])
def test_served_episodes_are_identical_to_in_process_ones(env):
    with serve(env) as host:
        here, there = Source(env, {}), Source(host.url, {})
        for index, player in enumerate(["oracle", "novice", "random"] if env in SELF_CONTAINED else ["random"]):
            expected = episode(here, index, ScriptedPolicy(player))
            replies = [turn.reply for turn in expected.turns]
            assert expected.score and replies
            assert episode(there, index, Moves(*replies), len(replies)) == expected
        assert episode(there, index, ScriptedPolicy("random")).messages() == expected.messages()
        assert not host.seats


@pytest.mark.parametrize("env", [*SELF_CONTAINED, Guess])
def test_mistakes_cost_the_same_when_served(env):
    here = Source(env, {})
    name = list(tools_of(here.probe))[-1]
    moves = [
        Reply(text="No call 🟩 \ud800"),
        Reply(calls=(ToolCall(error="broken JSON"), ToolCall(name="fly"), ToolCall(name=name, arguments=[]))),
        calling(name, nonsense=float("nan")),
    ]
    with serve(env) as host:
        expected = episode(here, 0, Moves(*moves), 3)
        assert expected.score and [turn.well_formed for turn in expected.turns] == [env == "code", False, False]
        assert episode(Source(host.url, {}), 0, Moves(*moves), 3) == expected


def test_a_served_run_trains_to_the_same_numbers(tiny, tmp_path):
    def train(env, out):
        grpo = {"steps": 3, "tasks_per_step": 2, "group_size": 4, "max_turn_tokens": 6, "learning_rate": 0.02}
        done = drillyard.train(
            model=tiny(), env=env, warmup={"steps": 0}, grpo=grpo, eval={"episodes": 8}, check=False, out=tmp_path / out
        )
        run = RunFolder(done.folder)
        return [row["reward"] for row in run.metrics()], [stage["reward"] for stage in run.stages()]

    with serve(Letters) as host:
        served = train(host.url, "served")
    assert served == train(Letters, "here") and len(set(served[0])) == 3


def test_failures_on_the_server_are_excluded_with_their_cause():
    with serve() as host, serve(BrokenGrader) as broken:
        cases = [
            (host, calling("add", amount=13), "unlucky"),
            (host, calling("add", amount=-1), "reward is None"),
            (host, calling("echo", text="a", delay=5), "time limit"),
            (broken, Reply(text="a"), "the grader is down"),
        ]
        for server, move, cause in cases:
            (played,) = play(server.url, move)
            assert played.score is None and cause in played.error


def test_a_group_queues_for_our_own_server():
    with serve(sessions=2) as host:
        played = play(host.url, calling("add", amount=2), calling("add", amount=3), seeds=[5] * 8)
        assert [each.score.reward for each in played] == [1.0] * 8
        assert not host.seats and not Tally.living


def test_the_client_sends_the_token_and_says_when_one_is_needed(monkeypatch):
    with serve(token="sesame") as host:
        monkeypatch.setenv("DRILLYARD_TOKEN", "sesame\n")
        with pytest.raises(InputError, match="HTTP 401") as refusal:
            Source(host.url, {})
        monkeypatch.setenv(*str(refusal.value).rpartition(" set ")[2].split("=", 1))  # As the message says to.
        assert play(host.url, calling("add", amount=5))[0].score.solved
        with pytest.raises(InputError, match="give size to `drillyard serve`"):
            Source(host.url, {"size": 3})

"""Servers that behave as those in OpenEnv's own collection do."""

import time
from random import Random

import pytest
from openenv.core.env_server import Action, Observation
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import field_validator

from drillyard.core.episode import Reply
from drillyard.core.errors import InputError
from drillyard.evaluation.audit.suites import audit
from drillyard.interop.openenv.client.observations import ObservationReader
from drillyard.interop.sources import Source
from drillyard.pipeline.preflight import check_inputs
from drillyard.pipeline.recipe import Recipe
from tests.interop.openenv.kit import calling, play, results
from tests.interop.openenv.peers import Plain, peer
from tests.toys import Guess, Letters


class Walk(Action):
    action: int

    @field_validator("action")
    @classmethod
    def _not_huge(cls, action):
        if action > 99:
            raise ValueError("too far")
        return action


class Place(Observation):
    place: int
    execution_time: float | None = None


class Maze(Plain):
    """One task for every seed. Each step costs, and a move above 7 raises."""

    action, observation, timed = Walk, Place, False

    def reset(self):
        self.place = 0
        return Place(place=0)

    def step(self, action):
        if action.action > 7:
            raise ValueError(f"{action.action} is not a valid Action")
        if action.action < 0:
            raise OSError("Invalid API key")
        self.place += 1
        return Place(place=self.place, reward=-0.5, execution_time=time.time() if self.timed else None)

    def get_metadata(self):
        return EnvironmentMetadata(name="maze", description="Find the exit.")


class Timed(Maze):
    timed = True


@pytest.fixture(scope="module")
def maze():
    with peer(Maze, sessions=1) as host:
        yield host.url


def walk(action):
    return calling("step", action=action)


@pytest.mark.parametrize("moves", [[Reply(text="Hm")], [walk(9)] * 3, [walk(100)], [walk(1), walk("up")]])
def test_a_failure_to_act_is_scored_no_better_than_the_worst_play(maze, moves):
    source = Source(maze, {"max_turns": 3})
    (worst,), (failed,) = play(source, *[walk(1)] * 3), play(source, *moves)
    assert (failed.score.reward, worst.score.reward) == (-2.5, -1.5) and not failed.turns[-1].well_formed


def test_the_servers_own_failure_is_not_the_models_mistake(maze):
    assert "Invalid API key" in play(maze, walk(-1))[0].error


def test_the_model_is_given_the_servers_description_and_a_prompt(maze):
    (played,) = play(maze, walk(1), prompt="Hurry.")
    assert [message["content"] for message in played.opening] == ["Find the exit.", "Hurry.\n0"]


def test_check_says_that_there_is_one_task_and_that_quitting_pays_and_train_agrees(capsys):
    with peer(Maze, sessions=32) as host:
        found = {finding.check: finding for finding in audit(Source(host.url, {"max_turns": 4}))}
        inputs = check_inputs(Recipe(model="unused", env=host.url, env_args={"max_turns": 4}))
    assert "one task" in found["splits"].message and "Quitting pays" in found["quit"].message
    assert inputs.one_task and "Quitting pays" in capsys.readouterr().err


def test_a_field_that_differs_is_named_and_can_be_hidden():
    with peer(Timed, sessions=32) as host:
        (found,) = [f for f in audit(Source(host.url, {"max_turns": 2})) if f.check == "repeatable"]
        (played,) = play(host.url, walk(1), hide="execution_time")
    assert "`execution_time` differs" in found.message and not found.fatal and results(played) == ["1"]


def test_a_move_that_changes_nothing_is_said_to():
    reader, board = ObservationReader(), {"fen": "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w", "is_check": False}
    assert "fen" in reader.tell(board) and reader.tell(board).startswith("Nothing changed")


def test_what_a_prompt_and_a_transcript_both_hold_is_read_once():
    reader, rules = ObservationReader(), "You are playing Wordle. Wrap each guess in square brackets."
    told = [
        reader.tell({"prompt": text, "messages": [{"sender_id": -1, "content": f"[GAME] {text}"}], "turn": 1})
        for text in (rules, f"{rules}\nX X Y X G")
    ]
    assert told[0].count("Wordle") == told[1].count("X X Y") == 1 and "Wordle" not in told[1]


class Judged(Guess):
    def reward(self):
        return self.solved + Random().gauss(0, 0.1)


class Chatty(Letters):
    max_turns = 2

    def reply(self, text):
        self.text = text
        return f"Go on {Random().random()}"


@pytest.mark.parametrize("env", [Judged, Chatty])
def test_a_noisy_judge_or_user_is_a_warning_with_the_noise(env, capsys):
    check_inputs(Recipe(model="unused", env=env))
    assert "standard deviation of" in capsys.readouterr().err


def test_a_check_can_be_waived_by_name(capsys):
    env = type("Unseeded", (Letters,), {"reset": lambda *_: str(Random().random())})
    with pytest.raises(InputError, match=r'waive = \["repeatable"\]'):
        check_inputs(Recipe(model="unused", env=env))
    check_inputs(Recipe(model="unused", env=env, waive="repeatable"))
    assert "Waived" in capsys.readouterr().err

"""Servers with room for one session, as most of OpenEnv's own have."""

import asyncio
import time
from random import Random
from typing import Literal

import pytest
from openenv.core.env_server import Action, Observation

import drillyard
from drillyard.core import waiting
from drillyard.core.episode import Reply, Turn
from drillyard.interop.openenv.client import base, connection
from drillyard.interop.sources import Source
from drillyard.pipeline import searching
from drillyard.rollout.loop import Rollout
from drillyard.runs.folder import RunFolder
from tests.interop.openenv.kit import Moves, calling, play, results
from tests.interop.openenv.peers import Adder, Plain, Seen, peer


class Board(Observation):
    cells: list[int]


class Game(Plain):
    """Like OpenEnv's games, it takes no seed and allows no second session."""

    SUPPORTS_CONCURRENT_SESSIONS = False
    observation, size = Board, 7

    def reset(self):
        self.cells = [0] * self.size
        return Board(cells=self.cells, reward=0.0)


class Connect4(Game):
    """A move off the board loses at once, and no other step is paid until the end."""

    class action(Action):
        column: int

    def step(self, action):
        if not 0 <= action.column < self.size:
            return Board(cells=self.cells, reward=-1, done=True)
        self.cells[action.column] += 1
        return Board(cells=self.cells, reward=float(4 in self.cells), done=4 in self.cells)


class GridWorld(Game):
    """Each step costs, and random play seldom reaches the goal."""

    size = 2

    class action(Action):
        action: Literal["UP", "DOWN", "LEFT", "RIGHT"]

    def step(self, action):
        axis, change = action.action in ("LEFT", "RIGHT"), 1 if action.action in ("DOWN", "RIGHT") else -1
        self.cells[axis] = min(max(self.cells[axis] + change, 0), 4)
        return Board(cells=self.cells, reward=1.0 if self.cells == [4, 4] else -0.1, done=self.cells == [4, 4])


class Maze(Game):
    """A number that is no move raises."""

    size = 4

    class action(Action):
        action: int

    def step(self, action):
        if action.action not in range(self.size):
            raise ValueError(f"{action.action} is not a valid Action")
        self.cells[action.action] += 1
        return Board(cells=self.cells, reward=-0.75 if action.action else -0.05)


class Wildfire(Game):
    """Free text and optional numbers, a larger observation, and no end in sight."""

    size = 36

    class action(Action):
        action: str
        x: int | None = None
        y: int | None = None

    def step(self, action):
        if action.action == "water" and action.x in range(self.size):
            self.cells[action.x] = 4
        return Board(cells=self.cells, reward=self.cells.count(4) / 4 - 0.06)


GAMES = [Connect4, GridWorld, Maze, Wildfire]


class Erratic:
    """Each episode mixes valid and invalid turns in its own way, and thinks for a moment before each."""

    def join(self, session, seed):
        rng = Random(seed)
        player = Moves(*(rng.choice([Reply(text="Hm"), calling("step", column=rng.randrange(9))]) for _ in range(3)))

        class Thinking:
            async def act(self, messages):
                await asyncio.sleep(rng.random() / 500)
                return await player.act(messages)

        return Thinking()


def test_many_episodes_that_need_a_penalty_share_one_session(monkeypatch):
    monkeypatch.setattr(connection, "STALLED_SECONDS", 15.0)  # A deadlock then fails the test, and does not hang it.
    with peer(Connect4) as host:
        source = Source(host.url, {"max_turns": 3})
        groups = Rollout(make_env=source.make_env, policy=Erratic()).groups(source.tasks("train")[:4], 8, 0)
        assert [episode.error for group in groups for episode in group.episodes] == [None] * 32
        assert host.env.living == 0


class Gathering:
    """Makes no move until `size` episodes wait for their first, as a batch of a model's does."""

    def __init__(self, size):
        self._together = asyncio.Barrier(size)

    def join(self, session, seed):
        return self

    async def act(self, messages):
        if messages[0]["role"] == "user":
            await asyncio.wait_for(self._together.wait(), 20)
        return Turn(reply=calling("step", kind="add", amount=2))


def test_episodes_hold_no_session_until_their_first_valid_action(monkeypatch):
    monkeypatch.setattr(base, "_QUICK_RESET_SECONDS", 60)
    with peer(Adder) as host:
        source = Source(host.url, {})
        play(source, calling("step", kind="stop"), seeds=range(4))  # These find the server full.
        plays = [(source.tasks("train")[seed], 0) for seed in (2, 4, 6, 8)]
        played = Rollout(make_env=source.make_env, policy=Gathering(4)).episodes(plays)
        assert [(len(each.turns), each.score.solved) for each in played] == [(n, True) for n in (1, 2, 3, 4)]


@pytest.mark.parametrize("kinds", [2, 10**9])
def test_a_step_is_taken_in_the_task_that_the_model_was_shown_even_if_resets_differ(kinds):
    rng = Random(0)

    class Unseeded(Adder):
        def reset(self):
            return super().reset(rng.randrange(kinds))

        def step(self, action):
            return Seen(text=f"Reach {self.goal}.", reward=0, done=True)

    with peer(Unseeded) as host:
        for episode in play(host.url, calling("step", kind="stop"), seeds=range(16)):
            assert results(episode) == [episode.opening[0]["content"]]


def test_a_long_wait_for_a_session_or_an_answer_says_what_it_is_for(monkeypatch, caplog):
    with peer(Adder) as host:
        source = Source(host.url, {})
        monkeypatch.setattr(waiting, "QUIET_SECONDS", 0.3)
        slow = calling("step", kind="stop", amount=99)
        assert all(episode.score for episode in play(source, slow, seeds=[1, 2]))
    assert f"Waiting for a free session at {host.url}" in caplog.text
    assert f"Waiting for {host.url} to answer a step" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("game", GAMES)
def test_a_game_is_searched_for_a_limited_time_and_takes_a_training_step_in_two_minutes(
    game, tiny, tmp_path, monkeypatch, capsys
):
    """Search's time and the turns are cut short, to keep this quick."""
    monkeypatch.setattr(searching, "_QUEUEING_SECONDS", 0.5)
    started, grpo = time.monotonic(), {"steps": 1, "max_turns": 2, "max_turn_tokens": 64}
    with peer(game) as host:
        done = drillyard.train(
            model=tiny(), env=host.url, warmup={"steps": 1}, grpo=grpo, eval={"episodes": 0}, out=tmp_path
        )
        assert host.env.living == 0
    (row,) = [row for row in RunFolder(done.folder).metrics() if row["kind"] == "grpo"]
    assert row["errors"] == 0 and time.monotonic() - started < 120
    assert "Search stopped after 0.5 s" in capsys.readouterr().err

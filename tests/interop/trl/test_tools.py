"""A row's `tools` are offered to the model, and a class's objects are reused as in TRL."""

import sqlite3

import numpy as np
import pytest

from drillyard.core.errors import InputError
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from tests.interop.trl.kit import Lock, call, length, played, results, source_of

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
ASK = [{"role": "user", "content": "Rain?"}]
NO_EVAL = {"episodes": 0}


def completion_of(row, turn):
    seen = []

    def note(completions, **columns):
        seen.extend(completions)
        return [1.0]

    episode = played(source_of(train_dataset=[row], reward_funcs=note, eval=NO_EVAL), turn)
    return episode, seen[0]


def test_a_rows_tools_are_offered_and_reward_functions_see_every_call():
    turn = "\n".join(call("weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Rome"))
    episode, (message,) = completion_of({"prompt": ASK, "tools": [WEATHER]}, turn)
    assert episode.tools == ({"type": "function", "function": WEATHER},)
    assert [each["function"]["arguments"]["city"] for each in message["tool_calls"]] == ["Oslo", "Rome"]
    assert (episode.outcome, episode.turns[0].well_formed, results(episode)) == ("finished", True, [])


@pytest.mark.parametrize(
    ("turn", "well_formed"), [("No.", True), (call("fly"), False), (call("weather", '{"city": 3}'), False)]
)
def test_with_a_text_prompt_the_completion_is_text_and_a_wrong_call_is_malformed(turn, well_formed):
    episode, text = completion_of({"prompt": "Rain?", "system": "Be brief.", "tools": [WEATHER]}, turn)
    assert (text, episode.turns[0].well_formed) == (turn, well_formed)
    assert [message["content"] for message in episode.opening] == ["Be brief.", "Rain?"]


def test_a_class_runs_the_tools_that_a_row_offers_and_lacks_none():
    class Two(Lock):
        def kick(self) -> str:
            """Kick it."""

    turn = {"name": "turn", "description": "Mine.", "parameters": {"properties": {"digit": {"type": "integer"}}}}
    source = source_of(env=Two, train_dataset=[{"prompt": ASK, "code": 3, "tools": [turn]}])
    episode = played(source, call("turn", '{"digit": 3}'))
    assert episode.tools == ({"type": "function", "function": turn},) and episode.score.solved
    with pytest.raises(InputError, match="has 'weather', and Two has no method"):
        source_of(env=Two, train_dataset=[{"prompt": ASK, "tools": [WEATHER]}])


def test_a_class_that_names_the_column_reads_it_itself():
    class Own(Lock):
        def reset(self, tools, seed):
            return f"{super().reset(seed)} {tools}"

    episode = played(source_of(env=Own, train_dataset=[{"tools": "a saw"}]), "No.")
    assert episode.opening[0]["content"].endswith("a saw")


def test_objects_with_no_close_are_reused_on_their_own_threads_and_keep_no_result():
    made = []

    class Client:
        def __init__(self):
            self.db = sqlite3.connect(":memory:")
            made.append(self)

        def reset(self, seed):
            self.seed = self.db.execute("select ?", [seed]).fetchone()[0]
            return "Go."

        def get_reward(self):
            if self.seed == 0:
                self.solved = True
            return 1.0

    source = source_of(env=Client)
    rollout = Rollout(make_env=source.make_env, policy=ScriptedPolicy("random"))
    for step in range(6):
        (group,) = rollout.groups(source.tasks("train")[step : step + 1], 4, step)
        assert [episode.score.solved for episode in group.episodes] == [step == 0] * 4
    assert len(made) <= 4 + 1  # And one to look at.


@pytest.mark.parametrize("value", [True, np.True_, 1.0, False, 0, float("nan"), "False", 0.5, [False]])
def test_solved_is_true_or_false_and_anything_else_excludes_the_episode(value):
    class Unsure(Lock):
        solved = value

    episode = played(source_of(env=Unsure, reward_funcs=length), "No.")
    if value in (0, 1):
        assert episode.score.solved == value
    else:
        assert episode.score is None and "solved" in episode.error

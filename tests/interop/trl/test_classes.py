import asyncio
import sqlite3

import pytest

import drillyard
from drillyard.core.episode import Outcome
from drillyard.core.errors import InputError
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.preflight import check_inputs
from tests.interop.trl.kit import Lock, call, length, played, results, source_of

ROWS = [{"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Open it. "}], "code": 4}]


def lock(cls=Lock, **keys):
    return source_of(env=cls, train_dataset=ROWS, **keys)


def test_reset_gets_the_row_and_its_text_ends_the_prompt():
    episode = played(lock(), call("turn", '{"digit": "4"}') + call("turn", '{"digit": 5}'))
    assert [message["content"] for message in episode.opening] == ["Be brief.", "Open it. The code is near 4."]
    assert [tool["function"]["name"] for tool in episode.tools] == ["turn"]
    assert results(episode) == ["{'open': True}"]
    assert (episode.outcome, episode.score.reward, episode.score.solved) == (Outcome.FINISHED, 1, True)
    assert ROWS[0]["prompt"][1]["content"] == "Open it. "


def test_a_tool_that_raises_tells_the_model_and_a_plain_reply_ends_the_episode():
    episode = played(lock(), call("turn", '{"digit": 12}'), call("close"), "I give up.")
    assert results(episode) == ["{'error': 'one digit only'}", "Error: no tool named close"]
    assert (episode.outcome, episode.score.reward, episode.score.solved) == (Outcome.FINISHED, 0, False)


def test_every_object_is_closed_and_the_probe_too():
    made = []

    class Counted(Lock):
        def __init__(self):
            super().__init__()
            made.append(self)

    played(lock(Counted), "No.")
    assert [one.closed for one in made] == [True, True]


def test_with_no_data_set_the_seed_makes_the_task():
    source = source_of(env=Lock, env_args={"digits": 10**6})

    def opening(index):
        return source.make_env().reset(source.tasks("train")[index])

    assert opening(0) == opening(0) != opening(1)


def test_a_reset_that_takes_nothing_is_given_nothing():
    class Plain:
        reward = 0.5

        def reset(self):
            return "Go"

    assert played(source_of(env=Plain), "Gone").score.reward == 0.5


@pytest.mark.parametrize("name", ["reward", "get_reward"])
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_the_reward_may_be_a_method(name, kind):
    async def later(self):
        return 0.25

    cls = type("Scored", (), {"reset": lambda self: "Go", name: later if kind == "async" else lambda self: 0.25})
    episode = played(source_of(env=cls), "Gone")
    assert (episode.score.reward, episode.tools) == (0.25, ())


def test_async_methods_work_and_sync_ones_stay_on_the_constructors_thread():
    class Mixed:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        async def reset(self, **row):
            return "Go"

        async def wait(self):
            await asyncio.sleep(0)
            raise KeyError("gone")

        @property
        def reward(self):
            return self.database.execute("select 3").fetchone()[0]

    episode = played(source_of(env=Mixed), call("wait"), "Done")
    assert (results(episode), episode.score.reward) == ([str({"error": "'gone'"})], 3)


def test_functions_replace_reward_and_add_to_get_reward():
    def from_env(environments, **kwargs):
        return [env.reward for env in environments]

    class Owned(Lock):
        def get_reward(self):
            return 0.5

    win = call("turn", '{"digit": 4}')
    assert played(lock(reward_funcs=from_env), win).score.parts == {"from_env": 1}
    assert played(lock(Owned, reward_funcs=from_env, reward_weights=[2]), win).score.parts == {
        "from_env": 2,
        "Owned": 0.5,
    }


def test_completions_hold_calls_and_results():
    seen = []
    source = lock(reward_funcs=lambda completions: seen.extend(completions) or [0])
    played(source, call("turn", '{"digit": 1}'), "No luck.")
    assert [message["role"] for message in seen[0]] == ["assistant", "tool", "assistant"]
    assert seen[0][0]["tool_calls"][0]["function"] == {"name": "turn", "arguments": {"digit": 1}}
    assert [message["content"] for message in seen[0][1:]] == ["{'open': False}", "No luck."]


def test_a_reward_that_was_never_set_is_not_zero():
    class Unset:
        def reset(self):
            return "Go"

        def win(self):
            self.reward = 1

    episode = played(source_of(env=Unset), "No.")
    assert episode.score is None and "None" in episode.error


def test_a_class_is_evaluated_as_it_stands_with_its_own_players():
    class Taught(Lock):
        def oracle(self):
            yield "turn", {"digit": self.code}

    random, oracle = drillyard.evaluate(Taught, "random", "oracle", episodes=20)["results"]
    assert random["errors"] == 0 and 0 < random["solved"]["mean"] < oracle["solved"]["mean"] == 1
    with pytest.raises(InputError, match="has no oracle player"):
        drillyard.evaluate("tests.interop.trl.kit:Lock", "oracle")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": type("Bare", (), {})}, "`reset`"),
        ({"env": type("Unscored", (), {"reset": lambda self: "Go"})}, "needs a `reward`"),
        ({"env": type("Needy", (Lock,), {"reset": lambda self, cod: ""}), "train_dataset": ROWS}, "mean 'code'"),
        ({"env": Lock, "env_args": {"digit": 3}}, "Did you mean 'digits'"),
        ({"env": "ops", "reward_funcs": length}, "has its own tasks and reward"),
        ({"train_dataset": ROWS, "reward_funcs": length, "env_args": {"a": 1}}, "no use without env"),
    ],
)
def test_a_bad_class_gets_one_clear_message(keys, message):
    with pytest.raises(InputError, match=message):
        check_inputs(load_recipe({"model": "m"}, keys))

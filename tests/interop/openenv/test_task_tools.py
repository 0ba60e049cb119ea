"""Tools that come with the task, and turns that are graded whole, through `drillyard serve`."""

import json

import pytest

from drillyard import Env
from drillyard.core.episode import Reply, ToolCall, Turn
from drillyard.interop.sources import Source
from drillyard.rollout.scripted import ScriptedPolicy
from tests.cli.kit import drillyard
from tests.interop.openenv.kit import Moves, ask, call, calling, serve, step
from tests.interop.openenv.test_native import episode

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"parameters": CITY, "name": "weather", "strict": True}}
OSLO, ROME = (ToolCall(name="weather", arguments={"city": city}) for city in ("Oslo", "Rome"))


class Offering(Env):
    def reset(self, task):
        self.offer([{"type": "function", "function": {"name": f"ask_{task.seed}", "parameters": CITY}}, WEATHER])
        return "Ask."

    def call(self, name, arguments):
        return f"{name}: {arguments['city']}"

    def random(self, rng):
        yield [("weather", {"city": str(rng.random())}), ("weather", {})]

    def reward(self):
        return 1.0


class Cut(Moves):
    def join(self, session, seed):
        return self

    async def act(self, messages):
        return Turn(reply=Reply(calls=(OSLO, ROME)), cut=True)


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """The same log, in this process and served. Each conversation wants two calls, and then none."""
    folder, arguments = tmp_path_factory.mktemp("logs"), {}
    for key in ("data", "eval_data"):
        results = [{"role": "tool", "content": "Rain"}] * 2
        messages = [{"role": "user", "content": f"Oslo and Rome? ({key})"}, Reply(calls=(OSLO, ROME)).message()]
        row = {"messages": [*messages, *results, Reply(text="Rain.").message()], "tools": [WEATHER]}
        (file := folder / f"{key}.jsonl").write_text(json.dumps(row))
        arguments[key] = str(file)
    with serve("calls", **arguments) as host:
        yield Source("calls", arguments), Source(host.url, {}), host


def test_each_task_has_its_own_tools_with_their_schemas_as_written():
    with serve(Offering) as host:
        here, there = Source(Offering, {}), Source(host.url, {})
        for seed in (1, 2):
            moves = Moves(calling(f"ask_{seed}", city="Oslo"), calling("ask_3", city="Oslo"), calling("weather"))
            played = episode(there, seed, moves, 3, "train")
            assert played == episode(here, seed, moves, 3, "train")
            assert [turn.well_formed for turn in played.turns] == [True, False, False]
            assert json.dumps(played.tools[1]) == json.dumps(WEATHER)
        random = ScriptedPolicy("random")
        assert episode(there, 0, random) == episode(here, 0, random)


def test_served_calls_grades_every_turn_as_it_does_in_process(calls):
    here, there, _ = calls
    odd = [ToolCall(error="broken"), ToolCall(name="fly\ud800"), ToolCall(name="weather", arguments='{"city": "Oslo"}')]
    replies = [Reply(calls=(ROME, OSLO)), Reply(calls=(OSLO,)), *(Reply(calls=(OSLO, each)) for each in odd)]
    replies += [Reply(text="No. \ud800"), Reply(text='{"name": "weather", "arguments": {}}')]
    rewards = set()
    for index in (0, 1):
        for policy in [*map(Moves, replies), Cut(), ScriptedPolicy("random")]:
            played = episode(there, index, policy)
            assert played == episode(here, index, policy)
            rewards.add(played.score.reward)
    assert {0.0, 1.0} < rewards and played.task.cluster


def test_any_client_can_play_calls(calls):
    both = [{"name": "weather", "arguments": each.arguments} for each in (OSLO, ROME)]
    with calls[2].socket() as socket:
        assert ask(socket, "reset", seed=0)["observation"]["task_tools"] == {"weather": WEATHER["function"]}
        assert step(socket, {"type": "turn", "calls": both})["reward"] == 1
        ask(socket, "reset", seed=0)
        assert 0 < step(socket, call("weather", city="Oslo"))["reward"] < 1


def test_an_agent_with_its_own_loop_is_refused(tmp_path):
    (tmp_path / "agent.py").write_text("def act(task, base_url):\n    return 0\n")
    done = drillyard("serve", f"{tmp_path}/agent.py:act")
    assert done.returncode == 2 and "cannot be served" in done.stderr

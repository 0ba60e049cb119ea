import pytest

from drillyard import Env, tool
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy
from tests.scripted import play
from tests.toys import Guess

TAKES = {"type": "object", "properties": {"level": {"type": "integer", "maximum": 9}}, "required": ["level"]}


def lamps(*moves, schemas=None):
    class Lamps(Env):
        def reset(self, task):
            self.offer(schemas or [{"name": f"lamp_{task.seed}", "parameters": TAKES}])
            return "Go."

        async def call(self, name, arguments):
            return {name: arguments}

        @tool
        def wait(self) -> str:
            return "Waited"

        def reward(self):
            return 0

        def oracle(self):
            for move in moves:  # noqa: UP028, since a list's iterator cannot be sent the results.
                yield move

    return play(Rollout(make_env=Lamps, policy=ScriptedPolicy("oracle")))


def test_offered_tools_are_recorded_as_given_and_run_beside_methods_in_one_turn():
    episode = lamps([("lamp_3", {"level": 2}), ("wait", {})])
    assert episode.tools[1] == {"type": "function", "function": {"name": "lamp_3", "parameters": TAKES}}
    assert [result["content"] for result in episode.turns[0].results] == ['{"lamp_3": {"level": 2}}', "Waited"]


@pytest.mark.parametrize(
    "arguments", [{}, {"level": "2"}, {"level": 10}, {"level": float("nan")}, {"level": 1, "x": 1}]
)
def test_arguments_that_do_not_fit_the_schema_are_the_models_mistake(arguments):
    episode = lamps(("lamp_3", arguments))
    assert episode.score and not episode.turns[0].well_formed
    assert episode.turns[0].results[0]["content"].startswith("Error:")


@pytest.mark.parametrize(("schemas", "complaint"), [([{"name": "wait"}], "clashes"), ([{"title": "x"}], "with a name")])
def test_a_bad_offer_is_the_environments_failure(schemas, complaint):
    assert complaint in lamps(schemas=schemas).error


def test_an_environment_may_still_have_tools_called_offer_and_call():
    class Poker(Env):
        def reset(self, task):
            return "Go."

        @tool
        def call(self) -> str:
            return "Called"

        @tool
        def offer(self) -> str:
            return "Offered"

        def reward(self):
            return 0

        def oracle(self):
            yield [("call", {}), ("offer", {})]

    [turn] = play(Rollout(make_env=Poker, policy=ScriptedPolicy("oracle"))).turns
    assert [result["content"] for result in turn.results] == ["Called", "Offered"]


def test_a_system_prompt_that_is_not_text_is_refused():
    env = type("Odd", (Guess,), {"system": {"role": "system", "content": "Hi"}})
    assert "`system` must be text" in play(Rollout(make_env=env, policy=ScriptedPolicy("oracle"))).error

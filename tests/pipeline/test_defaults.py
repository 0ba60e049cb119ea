"""What a recipe leaves open is chosen before the first step, printed and stored, and a resume reads it."""

import json

import pytest

import drillyard
from drillyard.core.errors import InputError
from drillyard.pipeline.defaults import open_keys, settled, uncounted, with_choices, with_epochs, with_schedule
from drillyard.pipeline.load import load_recipe, stored_recipe
from drillyard.runs.folder import RunFolder
from tests.toys import Guess, Letters

GRPO = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "max_turn_tokens": 4, "max_turns": 1}


@pytest.mark.parametrize(
    ("keys", "has_tools", "warmup_rate", "grpo"),
    [
        ({}, True, 1e-3, (5e-5, False, "episode", True)),
        ({"lora.rank": 0}, True, 2e-5, (2e-6, False, "episode", True)),
        ({"warmup.steps": 3, "grpo.grammar": True}, True, 2e-4, (5e-5, True, "turn", False)),
        ({"warmup.steps": 0}, True, None, (5e-5, True, "turn", False)),
        ({"warmup.steps": 0, "grpo.learning_rate": 1.0}, False, None, (1.0, True, "episode", False)),
    ],
)
def test_what_each_auto_comes_to(keys, has_tools, warmup_rate, grpo):
    recipe = with_schedule(load_recipe({"model": "m", "env": "ops"}, keys))
    recipe = settled(recipe, has_tools=has_tools, why_no_grammar=None, tool_format="native")
    assert (recipe.warmup.learning_rate, recipe.tool_format) == (warmup_rate, "native")
    assert (recipe.grpo.learning_rate, recipe.grpo.grammar, recipe.grpo.credit, recipe.grpo.stop_early) == grpo


def test_a_model_teacher_has_the_grammar_unless_the_run_refuses_it():
    recipes = (load_recipe({"model": "m", "env": "ops", "warmup.steps": 1, "grpo.grammar": g}) for g in ("auto", False))
    found = [settled(recipe, has_tools=True, why_no_grammar=None, tool_format="native") for recipe in recipes]
    assert [(recipe.warmup.grammar, recipe.grpo.grammar) for recipe in found] == [(True, False), (False, False)]


def test_choices_are_stored_and_a_resume_keeps_them(tiny, tmp_path, monkeypatch, capsys):
    def train(**keys):
        recipe = {"model": tiny(), "env": Guess, "grpo": GRPO, "eval.episodes": 0, "warmup.steps": 0, "check": False}
        return RunFolder(drillyard.train(recipe, out=tmp_path, **keys).folder)

    run = train(grpo={"credit": "episode"})
    assert "grpo, 1 step, learning rate 5e-05, with the grammar, credit by episode" in capsys.readouterr().err
    stored = stored_recipe(run)
    assert stored.tool_format == "hermes" and not [key for key in open_keys(stored) if key.startswith("grpo")]
    for keys, change in [
        ({"grpo": {"credit": "episode", "learning_rate": 0.1}}, "grpo.learning_rate: 5e-05 -> 0.1"),
        ({"grpo": {"credit": "episode"}, "tool_format": "compact"}, "tool_format: 'hermes' -> 'compact'"),
        ({}, "grpo.credit: 'episode' -> 'auto'"),  # It was given, and not chosen.
    ]:
        with pytest.raises(InputError, match=change):
            train(**keys)

    monkeypatch.setattr("drillyard.pipeline.defaults._RATES", (0.1, 0.1))  # As a later release might.
    train(grpo={"credit": "episode", "steps": 2, "grammar": True})
    phases = [{"steps": 2}, {"grammar": False, "credit": "auto"}]
    for _ in range(2):
        train(grpo={"credit": "episode"}, phases=phases)
    assert [row["learning_rate"] for row in run.metrics()] == [5e-5, 5e-5, 0.1]
    assert [(phase.grammar, phase.credit) for phase in stored_recipe(run).phases] == [
        (True, "episode"),
        (False, "episode"),
    ]


def test_a_native_syntax_is_not_replaced_by_a_fallback(tiny, tmp_path):
    with pytest.raises(InputError, match='tool_format cannot be "native"'):
        drillyard.train(model=tiny(), env=Guess, tool_format="native", check=False, out=tmp_path)


def test_epochs_come_to_steps_over_rows_or_tasks_and_more_of_them_extend_a_run(tiny, tmp_path):
    log = tmp_path / "log.jsonl"
    turns = ([{"role": "user", "content": f"Say {n}"}, {"role": "assistant", "content": "a"}] for n in range(5))
    log.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    recipe = {"model": tiny(), "env": Letters, "grpo": GRPO, "eval.episodes": 0, "check": False}
    recipe["warmup"] = {"data": log, "epochs": 1.5, "episodes_per_step": 4}

    def steps(epochs):  # Of 40 tasks, one in a step.
        summary = drillyard.train(recipe, out=tmp_path / "run", grpo={"epochs": epochs}).summary
        return [stage["steps"] for stage in summary["stages"]]

    assert [steps(0.05), steps(0.05), steps(0.075)] == [[2, 2], [2, 2], [2, 3]]
    assert len(RunFolder(tmp_path / "run").metrics()) == 5
    with pytest.raises(InputError, match=r"grpo\.steps: 3 -> 2"):
        steps(0.05)


def test_the_nearest_of_steps_and_epochs_gives_a_stages_length():
    def lengths(overrides):
        asked = load_recipe(recipe, overrides)
        counted = with_epochs(with_choices(asked, uncounted(asked)), asked, lambda _: 40)
        return [stage.steps for stage in counted.stages().values()]

    recipe = {"model": "m", "env": "ops", "grpo": {"epochs": 2}, "phases": [{}, {"steps": 3}, {"epochs": 0.5}]}
    assert lengths({}) == [20, 3, 5]
    assert lengths({"grpo.steps": 7, "phases.1.epochs": 1, "dpo.epochs": 1}) == [5, 7, 10, 5]
    with pytest.raises(InputError, match="warmup has both steps and epochs"):
        lengths({"warmup": {"steps": 1, "epochs": 1}})

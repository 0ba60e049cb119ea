import tomllib

import pytest

from drillyard.core.errors import InputError
from drillyard.core.overrides import parse_assignments
from drillyard.pipeline.changes import changes
from drillyard.pipeline.digests import recipe_digests
from drillyard.pipeline.load import built_in_recipes, load_recipe

BASE = {"model": "m", "env": "ops"}


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_resolved_recipe_reads_back_the_same(name, tmp_path):
    recipe = load_recipe(name)
    (tmp_path / "r.toml").write_text(recipe.to_toml(), encoding="utf-8")
    assert load_recipe(tmp_path / "r.toml") == recipe


@pytest.mark.parametrize("kind", ["warmup", "distill", "dpo", "grpo"])
def test_a_recipe_with_epochs_reads_back_the_same(kind):
    stages = {"distill.teacher": "a/b", f"{kind}.epochs": 1.5}
    phases = [] if kind == "warmup" else [{"kind": kind} | length for length in ({}, {"steps": 1}, {"epochs": 2})]
    for recipe in (load_recipe(BASE, stages), load_recipe(BASE, stages | {"phases": phases})):
        assert load_recipe(tomllib.loads(recipe.to_toml())) == recipe


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"grpo.group_sise": 4}, "grpo: unknown key 'group_sise'. Did you mean 'group_size'?"),
        ({"modle": "x"}, "Did you mean 'model'?"),
        ({"grpo.steps": -1}, "grpo.steps: Input should be greater than or equal to 0"),
        ({"grpo.learning_rate": float("nan")}, "grpo.learning_rate"),
        ({"grpo": 3}, "grpo: "),
        ({"eval.episodes": "many"}, "eval.episodes"),
        ({"phases": [{"name": "warmup"}]}, "'warmup' is taken"),
        ({"phases": [{"name": "../x"}]}, "phases.0.name"),
    ],
)
def test_a_bad_key_or_value_is_named(overrides, message):
    with pytest.raises(InputError) as caught:
        load_recipe(BASE, overrides)
    assert message in str(caught.value)


def test_a_group_of_one_is_refused_with_the_minimum():
    with pytest.raises(InputError, match="group_size: the minimum is 2"):
        load_recipe(BASE, {"grpo.group_size": 1})


def test_values_on_the_command_line_are_typed_where_they_can_be():
    texts = [
        "a=3",
        "b=2e-4",
        "c=false",
        "d=easy,hard",
        'e=["x"]',
        'f={"k": 1}',
        "g={k=1}",
        "h=x=y",
        "i=2026-01-02",
        "j=",
    ]
    values = [3, 2e-4, False, "easy,hard", ["x"], {"k": 1}, {"k": 1}, "x=y", "2026-01-02", ""]
    assert list(parse_assignments(texts).values()) == values
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_assignments(["steps"])


def test_phases_inherit_from_grpo_and_can_be_overridden_by_number():
    values = BASE | {"grpo": {"beta": 0.1, "steps": 3}, "phases": [{"name": "easy"}, {"beta": 0}]}
    phases = load_recipe(values, {"grpo.group_size": 4, "phases.1.steps": 7}).grpo_phases()
    assert [(p.name, p.beta, p.steps, p.group_size) for p in phases] == [("easy", 0.1, 3, 4), ("phase-2", 0, 7, 4)]


def test_paths_in_a_recipe_file_are_found_beside_it(tmp_path):
    (tmp_path / "game.py").touch()
    (tmp_path / "r.toml").write_text('model = "org/name"\r\nenv = "game.py:Game"\r\n', encoding="utf-8-sig")
    recipe = load_recipe(tmp_path / "r.toml")
    assert (recipe.model, recipe.env) == ("org/name", f"{tmp_path / 'game.py'}:Game")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "env is required"),
        ({"train_dataset": "a.csv"}, "both train_dataset and reward_funcs"),
        ({"env": "a:B", "eval_dataset": "a.csv"}, "needs a train_dataset"),
        ({"env": "a:B", "reward_funcs": "a:f", "reward_weights": [1, 2]}, "each of the 1 reward_funcs"),
    ],
)
def test_trl_keys_that_do_not_fit_together_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_recipe({"model": "m"}, keys)


def test_a_changed_file_or_function_makes_another_run(tmp_path):
    rows, code, stored = tmp_path / "rows.jsonl", tmp_path / "score.py", tmp_path / "stored.toml"
    rows.write_text('{"prompt": "a"}')
    code.write_text("def f(**_):\n    return [1]\n")
    recipe = load_recipe({"model": "m", "train_dataset": rows, "reward_funcs": f"{code}:f"})
    stored.write_text(recipe.to_toml())
    digests = recipe_digests(recipe)

    def changed():
        found = [changes(load_recipe(stored), digests, now) for now in (recipe, load_recipe(stored))]
        assert found[0] == found[1]
        return [change.removeprefix("the content of ").split(" (")[0].removesuffix(" changed") for change in found[0]]

    code.write_text("# A remark.\n\ndef f(**_):\n    return [1]\n")
    assert changed() == []
    code.write_text("def f(**_):\n    return [0.5]\n")
    rows.write_text('{"prompt": "b"}')
    assert changed() == ["train_dataset", "reward_funcs", "the file score.py"]

"""Runs that start from the reward alone, and runs whose teacher is a model."""

import shutil
import tomllib
from typing import Literal

import pytest
import tomli_w

import drillyard
from drillyard import Env, tool
from drillyard.pipeline.load import stored_recipe
from drillyard.report.wording import verdicts
from drillyard.runs.folder import RunFolder
from tests.pipeline.test_resume import outcome


class Door(Env):
    """Knock, then go left."""

    max_turns, knocked = 3, False

    def reset(self, task):
        self.solved = False
        return "A door."

    @tool
    def knock(self) -> str:
        """Knock."""
        self.knocked = True
        return "Open"

    @tool
    def go(self, way: Literal["l", "r", "up"]) -> str:
        """Leave."""
        self.done, self.solved = True, self.knocked and way == "l"
        return "Gone"

    def reward(self):
        return self.solved + 0.01


RECIPE = {"env": Door, "check": False, "eval.episodes": 24, "grpo": {"max_turn_tokens": 16, "tasks_per_step": 2}}


@pytest.fixture(scope="module")
def learned(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("door")
    return drillyard.train(RECIPE, model=tiny(), out=out, grpo={"steps": 40, "learning_rate": 0.02})


def test_a_random_model_learns_a_task_of_two_turns(learned):
    before, after = learned.summary["stages"]
    assert before["solved"]["mean"] < 0.5 < 0.85 < after["solved"]["mean"]
    assert after["greedy"]["solved"]["mean"] == 1 and "no_grammar" not in before
    assert max(row["logprob_gap_max"] for row in RunFolder(learned.folder).metrics()) < 1e-4
    page = (learned.folder / "report.html").read_text(encoding="utf-8")
    assert "grpo, greedy" in page and "grpo, without the grammar" in page


def test_a_run_that_explores_resumes_to_the_same_end(tiny, tmp_path):
    recipe = RECIPE | {"model": tiny(), "eval.episodes": 0, "grpo.steps": 5, "grpo.learning_rate": 0.02}
    recipe["grpo.revisits"] = 1

    def stop(event):
        assert event["step"] < 2

    with pytest.raises(RuntimeError, match="callback"):
        drillyard.train(recipe, out=tmp_path / "stopped", callbacks=[stop])
    resumed, straight = (drillyard.train(recipe, out=tmp_path / name).folder for name in ("stopped", "straight"))
    assert outcome(resumed) == outcome(straight)


def test_a_step_that_revisits_goes_back_to_a_solved_task_and_still_plays_a_new_one(tiny, tmp_path):
    recipe = RECIPE | {"model": tiny(), "eval.episodes": 0, "grpo.steps": 2, "grpo.group_size": 16}
    with pytest.raises(ValueError, match="revisits must be less than tasks_per_step"):
        drillyard.train(recipe, out=tmp_path, grpo={"revisits": 2})
    folder = RunFolder(drillyard.train(recipe, out=tmp_path, grpo={"revisits": 1}).folder)
    records = list(folder.episodes("grpo", "train"))
    revisited, new = (record["task"] for record in records[32::16])
    assert revisited in {record["task"] for record in records[:32] if record["solved"]}
    assert new not in {record["task"] for record in records[:32]}
    assert max(row["logprob_gap_max"] for row in folder.metrics()) < 1e-4


@pytest.mark.parametrize("teacher", ["self", "model", "run"])
def test_a_model_teaches_with_the_episodes_that_it_solved(tiny, learned, tmp_path, teacher):
    name = {"model": tiny("qwen2"), "run": learned.folder}.get(teacher, teacher)
    warmup = {"steps": 2, "teacher": name, "episodes_per_step": 16}
    run = drillyard.train(RECIPE, model=tiny(), out=tmp_path, warmup=warmup, grpo={"steps": 0}, eval={"episodes": 0})
    folder = RunFolder(run.folder)
    solved = sum(record["solved"] for record in folder.episodes("warmup", "train"))
    assert sum(row["demonstrations"] for row in folder.metrics()) == solved
    assert solved > 24 if teacher == "run" else 0 < solved < 24


def test_a_run_stored_before_there_was_a_grammar_goes_on_without_one(tiny, tmp_path):
    recipe = RECIPE | {"model": tiny(), "eval.episodes": 0, "grpo.group_size": 2, "grpo.max_turn_tokens": 3}

    def stop(event):
        assert event["step"] < 2

    with pytest.raises(RuntimeError, match="callback"):
        drillyard.train(recipe, out=tmp_path / "old", callbacks=[stop], grpo={"steps": 10, "grammar": False})
    stored = tomllib.loads((file := tmp_path / "old" / "recipe.toml").read_text())
    del stored["grpo"]["grammar"], stored["grpo"]["credit"]
    file.write_text(tomli_w.dumps(stored))
    shutil.copytree(tmp_path / "old", tmp_path / "copy")
    folder = RunFolder(drillyard.train(recipe, out=tmp_path / "old").folder)
    assert [row["well_formed"] for row in folder.metrics()] == [0] * 10
    assert stored_recipe(folder).grpo.grammar is False
    with pytest.raises(ValueError, match=r"grpo\.grammar: False -> True"):
        drillyard.train(recipe, out=tmp_path / "copy", grpo={"grammar": True})


@pytest.mark.parametrize(("low", "said"), [(-0.1, True), (0.1, False)])
def test_the_verdict_says_when_only_sampling_gained(low, said):
    def gain(low):
        return {key: {"mean": 0.2, "low": low, "high": 0.5} for key in ("reward", "solved")}

    stage = {"name": "grpo", "reward": 1, "gain": gain(0.1), "greedy": {"gain": gain(low)}}
    assert ("only under sampling" in verdicts([{"name": "baseline"}, stage])[0]) == said

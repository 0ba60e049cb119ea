"""Runs that start from the reward alone, and runs whose teacher is a model."""

from typing import Literal

import pytest

import drillyard
from drillyard import Env, tool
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


RECIPE = {
    "env": Door,
    "warmup": {"steps": 0},
    "check": False,
    "eval.episodes": 24,
    "tool_format": "compact",
    "grpo": {"max_turn_tokens": 16, "tasks_per_step": 2},
}


@pytest.fixture(scope="module")
def learned(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("door")
    return drillyard.train(RECIPE, model=tiny(), out=out, grpo={"steps": 40, "learning_rate": 0.02})


def test_a_random_model_learns_a_task_of_two_turns(learned):
    before, after = learned.summary["stages"]
    assert before["also"]["sampled"]["solved"]["mean"] < 0.5 < 0.85 < after["also"]["sampled"]["solved"]["mean"]
    assert after["also"]["grammar"]["solved"]["mean"] == 1 and not after["decoding"]["grammar"]
    assert max(row["logprob_gap_max"] for row in RunFolder(learned.folder).metrics()) < 1e-4
    page = (learned.folder / "report.html").read_text(encoding="utf-8")
    assert "grpo, greedy, with the grammar" in page and "<strong>greedy, no grammar</strong>" in page


def test_a_run_with_the_grammar_resumes_to_the_same_end(tiny, tmp_path):
    recipe = RECIPE | {"model": tiny(), "eval.episodes": 0, "grpo.steps": 5, "grpo.learning_rate": 0.02}

    def stop(event):
        assert event["step"] < 2

    with pytest.raises(RuntimeError, match="callback"):
        drillyard.train(recipe, out=tmp_path / "stopped", callbacks=[stop])
    resumed, straight = (drillyard.train(recipe, out=tmp_path / name).folder for name in ("stopped", "straight"))
    assert outcome(resumed) == outcome(straight)


@pytest.mark.parametrize("teacher", ["self", "model", "run"])
def test_a_model_teaches_with_the_episodes_that_it_solved(tiny, learned, tmp_path, teacher):
    name = {"model": tiny("qwen2"), "run": learned.folder}.get(teacher, teacher)
    warmup = {"steps": 2, "teacher": name, "episodes_per_step": 16}
    grpo = {"steps": 0, "max_turn_tokens": 96}  # Another model writes calls in its own, longer syntax.
    run = drillyard.train(RECIPE, model=tiny(), out=tmp_path, warmup=warmup, grpo=grpo, eval={"episodes": 0})
    folder = RunFolder(run.folder)
    solved = sum(record["solved"] for record in folder.episodes("warmup", "train"))
    assert sum(row["demonstrations"] for row in folder.metrics()) == solved
    assert solved > 24 if teacher == "run" else 0 < solved < 24

import json
import math

import pytest

import drillyard
from drillyard.core.errors import InputError, RunError
from drillyard.runs.folder import RunFolder
from drillyard.training.checkpoint import read_weights
from tests.tiny import save_tiny
from tests.toys import BrokenGrader, Guess, Letters

GRPO = {"steps": 2, "tasks_per_step": 2, "group_size": 3, "max_turn_tokens": 6, "learning_rate": 0.01}


@pytest.fixture
def train(tiny, tmp_path):
    def run(**overrides):
        recipe = {
            "model": tiny(),
            "env": "tests.toys:Letters",
            "warmup": {"steps": 0},
            "grpo": GRPO,
            "eval": {"episodes": 6},
        }
        return RunFolder(drillyard.train(recipe, out=tmp_path / "run", **overrides).folder)

    return run


def test_the_public_interface_is_small_and_callable():
    assert drillyard.__all__ == ["Env", "Task", "evaluate", "to_trl", "tool", "train"]
    assert all(callable(getattr(drillyard, name)) for name in drillyard.__all__)


def test_a_run_leaves_the_folder_that_the_contract_describes(train):
    run = train(warmup={"steps": 12, "learning_rate": 0.03})
    summary = json.loads((run.path / "summary.json").read_text())
    baseline, warmup, grpo = summary["stages"]
    assert (summary["format"], [s["kind"] for s in summary["stages"]]) == (2, ["baseline", "warmup", "grpo"])
    assert baseline["gain"] is None and warmup["gain"]["reward"]["mean"] > 0 and warmup["well_formed"] == 1
    assert grpo["gain"]["reward"]["mean"] == pytest.approx(grpo["reward"]["mean"] - warmup["reward"]["mean"])
    assert all(s["seconds"] > 0 and s["solved"]["low"] <= s["solved"]["high"] for s in summary["stages"])
    steps = [("warmup", n) for n in range(1, 13)] + [("grpo", 1), ("grpo", 2)]
    assert [(row["stage"], row["step"]) for row in run.metrics()] == steps
    assert all({"reward", "seconds", "logprob_gap"} <= set(row) for row in run.metrics()[-2:])
    tasks = [[record["task"] for record in run.episodes(stage["name"], "eval")] for stage in summary["stages"]]
    assert tasks[0] == tasks[1] == tasks[2] and all(task.startswith("eval-") for task in tasks[0])
    assert "grpo against warmup" in (run.path / "report.html").read_text()
    assert "torch" in json.loads((run.path / "versions.json").read_text())


def test_evaluating_a_run_and_its_base_model_repeats_the_summary(train, tiny):
    run = train()
    found = drillyard.evaluate("tests.toys:Letters", tiny(), run.path, episodes=6)
    assert [result["reward"] for result in found["results"]] == [stage["reward"] for stage in run.stages()]
    assert {result["decoding"]["temperature"] for result in found["results"]} == {0}
    assert found["difference"] == run.stages()[-1]["gain"]


def test_phases_run_in_order_with_their_own_tasks_and_are_each_evaluated(train):
    run = train(phases=[{"name": "first", "steps": 1, "env_args": {"prompt": "Run"}}, {"name": "second", "beta": 0.1}])
    assert [(s["name"], s["steps"], bool(s["gain"])) for s in run.stages()[1:]] == [
        ("first", 1, True),
        ("second", 2, True),
    ]
    asked = {
        (name, split): next(run.episodes(name, split)) for name in ("first", "second") for split in ("train", "eval")
    }
    assert [record["opening"][0]["content"].split()[0] for record in asked.values()] == ["Run", "Go", "Go", "Go"]


@pytest.mark.parametrize("template", [None, "smollm2"])
def test_a_model_with_no_tool_template_trains_in_a_stated_format(train, tmp_path, capsys, template):
    run = train(model=save_tiny(tmp_path / "model", template=template), env=Guess, warmup={"steps": 3})
    losses = [row["loss"] for row in run.metrics() if row["kind"] == "warmup"]
    assert losses[-1] < losses[0]
    assert "tool calls" in capsys.readouterr().err


def test_a_model_that_the_tree_cannot_serve_trains_and_says_so(train, tiny, capsys):
    assert train(model=tiny("lfm2")).metrics()[0]["logprob_gap_max"] < 1e-4
    assert "takes the plain path" in capsys.readouterr().err


def test_a_run_whose_episodes_all_fail_stops_with_the_cause_and_its_checkpoint(train, tmp_path):
    class Fading(Letters):
        graded = 0

        def reward(self):
            Fading.graded += 1
            return super().reward() if Fading.graded <= 6 else BrokenGrader.reward(self)

    with pytest.raises(RunError, match=r"3 steps in a row.*the grader is down"):
        train(env=Fading, check=False, grpo={"steps": 9}, eval={"episodes": 0})
    run = RunFolder(tmp_path / "run")
    assert [(row["reward"] is None, row["errors"]) for row in run.metrics()] == [(False, 0), (True, 6), (True, 6)]
    assert all(weight.isfinite().all() for weight in read_weights(run.checkpoints.latest()[1]).values())


@pytest.mark.parametrize("budget", [1, 37, None])
def test_five_groups_of_six_run_in_any_budget(train, budget):
    run = train(grpo={"steps": 1, "tasks_per_step": 5, "group_size": 6}, compute={"token_budget": budget})
    assert run.metrics()[0]["episodes"] == len(list(run.episodes("grpo", "train"))) == 30


@pytest.mark.parametrize("masked", [False, True])
def test_when_every_episode_is_cut_off_the_warning_names_the_setting(train, capsys, masked):
    (row,) = train(grpo={"steps": 1, "max_turn_tokens": 2, "mask_truncated_completions": masked}).metrics()
    assert math.isfinite(row["loss"]) and (row["out_of_tokens"], row["sampled_tokens"]) == (1.0, 12)
    assert "grpo.max_turn_tokens" in capsys.readouterr().err


class CannotStart(Letters):
    def reset(self, task):
        raise KeyError("board")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env": CannotStart}, "cannot start task .*KeyError: 'board'"),
        ({"warmup": {"steps": 1, "teacher": "novice"}}, "Letters has no novice player"),
        ({"warmup": {"steps": 1, "data": "none.jsonl"}}, "Cannot read none.jsonl"),
        ({"model": "./no/such/model"}, "does not exist"),
        ({"compute": {"device": "abacus"}}, "compute.device"),
        ({"lora": {"target_modules": ["nothing"]}}, "lora.target_modules"),
    ],
)
def test_bad_input_is_refused_before_any_work(train, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(**overrides)
    assert not RunFolder(tmp_path / "run").exists()


def test_a_folder_with_someone_elses_files_is_not_overwritten(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "metrics.jsonl").write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        train()
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == "mine"


def test_the_same_recipe_resumes_and_another_is_refused(train):
    first = train()
    before = first.summary(), first.metrics()
    again = train(compute={"token_budget": 64})
    assert (again.summary(), again.metrics()) == before
    with pytest.raises(InputError, match=r"grpo\.group_size: 3 -> 4"):
        train(grpo={"group_size": 4})

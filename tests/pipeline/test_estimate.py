"""The estimate of time and memory, in a dry run and at the start of a real one."""

import json
import re
import tomllib

import pytest
import torch

import drillyard
from drillyard.pipeline.dry_run import dry_run
from drillyard.pipeline.probe import Costs
from drillyard.runs.folder import RunFolder
from drillyard.training.checkpoint import read_weights
from tests.cli.kit import in_process

GRPO = {"steps": 2, "tasks_per_step": 2, "group_size": 3, "max_turn_tokens": 6}
FREE = {"trained": 0, "read": 0, "written": 0, "each_pass": 0, "activation_bytes": 0, "tokens": 0}


@pytest.fixture
def recipe(tiny):
    return {"model": tiny(), "env": "tests.toys:Letters", "check": False, "grpo": GRPO, "eval": {"episodes": 4}}


def figures(text):
    found = re.findall(r"  ([\w ]+): (?:at most )?([\d.,]+) min, ([\d.]+) GiB", text)
    return {name: (float(minutes.replace(",", "")), float(gib)) for name, minutes, gib in found}


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_dry_run_prints_the_resolved_recipe_and_each_stage_and_writes_nothing(tiny, tmp_path):
    keys = [f"model={tiny()}", "check=false", "grpo.max_episode_tokens=8192", "warmup.teacher=auto"]
    result = in_process("train", "ops", "--dry-run", "--out", tmp_path / "run", *(f"--set={key}" for key in keys))
    assert result.exit_code == 0 and not any(tmp_path.iterdir())
    settings, estimate = result.stdout.split("Estimated")
    stored = tomllib.loads(settings)
    assert (stored["warmup"]["teacher"], stored["grpo"]["grammar"], stored["tool_format"]) == (
        "oracle",
        False,
        "hermes",
    )
    assert list(figures(estimate)) == ["baseline", "warmup", "grpo", "in all"]
    assert re.findall(r"(\w+): at most", estimate) == ["warmup", "grpo", "all"]


def test_a_stage_costs_its_tokens_and_its_evaluations(recipe, tmp_path, monkeypatch):
    def estimated(costs, **keys):
        monkeypatch.setattr("drillyard.pipeline.estimate.measure_costs", lambda *_: Costs(**FREE | costs))
        return figures(dry_run(recipe, keys, tmp_path)[1])

    # A demonstration writes "abc" and ends its turn, and a second step costs what the first does.
    one, two = (estimated({"trained": 60}, warmup={"steps": steps}) for steps in (1, 2))
    assert one["baseline"][0] == 0 and two["warmup"][0] == 2 * one["warmup"][0] > 0 and two["grpo"][0] == one["grpo"][0]
    written = estimated({"written": 60}, warmup={"steps": 3}, eval={"every": 1})
    # Four episodes: to the turn's limit at first, and then as demonstrated, twice in mid-stage and in two ways.
    assert (written["baseline"][0], written["warmup"][0]) == (4 * 6, pytest.approx(4 * 4 * (2 + 2), abs=0.5))
    small, large = (
        estimated({"activation_bytes": 2**30}, warmup={"steps": 1}, compute={"token_budget": budget})
        for budget in (10, 20)
    )
    assert large["warmup"][1] - small["warmup"][1] == pytest.approx(10, abs=0.5)


def test_a_distillation_stage_costs_its_steps(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("drillyard.pipeline.estimate.measure_costs", lambda *_: Costs(**FREE | {"trained": 60}))
    keys = {"warmup.steps": 1, "distill.teacher": recipe["model"]}
    one, two = (figures(dry_run(recipe, keys | {"distill.steps": steps}, tmp_path)[1]) for steps in (1, 2))
    assert two["distill"][0] == 2 * one["distill"][0] > 0


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_a_distillation_stage_holds_what_grpo_does_of_the_same_groups(recipe, tmp_path, monkeypatch, path):
    costs = Costs(**FREE | {"activation_bytes": 2**30})
    monkeypatch.setattr("drillyard.pipeline.estimate.measure_costs", lambda *_: costs)
    groups, keys = {"steps": 1, "tasks_per_step": 4, "group_size": 4}, {"compute": {"token_budget": 10, "path": path}}
    stages = {"grpo": groups}, {"grpo.steps": 0, "distill": groups | {"teacher": recipe["model"]}}
    grpo, distill = (figures(dry_run(recipe, keys | {"warmup.steps": 0} | own, tmp_path)[1]) for own in stages)
    assert distill["distill"][1] == pytest.approx(grpo["grpo"][1], abs=0.5)


@pytest.mark.parametrize("stages", [{"warmup.steps": 2}, {"warmup.steps": 0, "dpo.steps": 1}])
def test_a_run_is_the_same_with_its_estimate_as_without(recipe, stages, tmp_path, monkeypatch, capsys):
    plain = RunFolder(drillyard.train(recipe, out=tmp_path / "plain", **stages).folder)
    assert "Estimated" not in capsys.readouterr().err  # It is too short to need one.
    monkeypatch.setattr("drillyard.pipeline.train._STEPS_TO_ESTIMATE", 1)
    probed = RunFolder(drillyard.train(recipe, out=tmp_path / "probed", **stages).folder)
    said = capsys.readouterr().err
    assert said.index("in all: ") < said.index("baseline: reward") and "at most" not in said
    weights, others = (read_weights(run.checkpoint()) for run in (plain, probed))
    assert all(torch.equal(weight, others[name]) for name, weight in weights.items())
    assert list(plain.episodes("grpo", "train")) == list(probed.episodes("grpo", "train"))

    before = content(tmp_path)
    assert dry_run(recipe, stages, probed.path)[1].endswith("would resume.")
    assert "grpo" in figures(dry_run(recipe, stages | {"model": probed.path}, tmp_path / "next")[1])
    assert content(tmp_path) == before


@pytest.mark.parametrize("stage", ["warmup", "dpo"])
def test_data_with_no_environment_has_an_estimate(tiny, stage, tmp_path):
    prompts = [[{"role": "user", "content": f"Say {number}"}] for number in range(20)]
    yes, no = ([{"role": "assistant", "content": text}] for text in ("yes", "no"))
    rows = [
        {"messages": p + yes} if stage == "warmup" else {"prompt": p, "chosen": yes, "rejected": no} for p in prompts
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    text = dry_run({"model": tiny()}, {stage: {"data": data, "epochs": 1000}}, tmp_path / "run")[1]
    assert list(found := figures(text)) == ["baseline", stage, "in all"] and found[stage][0] > 0


def test_a_warm_up_costs_its_mean_step_and_not_its_first(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("drillyard.pipeline.estimate.measure_costs", lambda *_: Costs(**FREE | {"trained": 60}))
    rows = [[{"role": "user", "content": "x " * 9**n}, {"role": "assistant", "content": "yes"}] for n in range(3)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    recipe = {"model": tiny(), "warmup": {"data": data, "steps": 3, "episodes_per_step": 1}, "eval": {"episodes": 0}}
    minutes = [figures(dry_run(recipe, {"seed": seed}, tmp_path / "run")[1])["warmup"][0] for seed in range(4)]
    assert max(minutes) == pytest.approx(min(minutes), abs=1)

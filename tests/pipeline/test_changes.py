"""A run never goes on across a change to what it measures, and never overwrites one that is ahead."""

import json
import shutil
from pathlib import Path
from random import SystemRandom

import pytest

import drillyard
from drillyard.core.errors import InputError, RunError
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.provenance import stored_digests
from drillyard.report.html import write_report
from drillyard.runs import files
from drillyard.runs.folder import RunFolder
from tests.interop.trl.kit import length
from tests.tiny import save_tiny
from tests.toys import Letters

GRPO = {"steps": 4, "tasks_per_step": 1, "group_size": 2, "max_turn_tokens": 3}
ENV = """
from drillyard import Env
from {helper} import BONUS

WEIGHTS, RULES = dict(), []
WEIGHTS.update(rare=1)

@RULES.append
def rule():
    return 'registered'

class Mine(Env):
    def __init__(self, files=None, log=None):
        self.log = log
    def reset(self, task):
        if self.log:
            with open(self.log, "a") as file:
                file.write("reset")
        return "Go" + {shown}
    def reply(self, text):
        self.text = text
    def reward(self):
        return len(getattr(self, "text", "")) + BONUS
"""


def stop(event):
    assert event.get("step") != 2


@pytest.fixture
def recipe(tmp_path):
    helper = f"bonus_{tmp_path.name}"
    (tmp_path / f"{helper}.py").write_text("BONUS = 0")
    (tmp_path / "mine.py").write_text(ENV.format(helper=helper, shown="str(task.seed)"))
    values = {"model": save_tiny(tmp_path / "model"), "env": f"{tmp_path}/mine.py:Mine", "out": tmp_path / "run"}
    return values | {"grpo": GRPO, "warmup": {"steps": 0}, "eval": {"episodes": 2}, "check": False}


def begin(recipe):
    with pytest.raises(RunError):
        drillyard.train(**recipe, callbacks=[stop])
    return RunFolder(recipe["out"])


def test_an_edit_to_code_data_or_weights_is_named_and_a_comment_is_no_edit(recipe, tmp_path):
    data, mine, helper = tmp_path / "shown.jsonl", tmp_path / "mine.py", next(tmp_path.glob("bonus_*.py"))
    data.write_text(json.dumps([{"role": "user", "content": "Go"}, {"role": "assistant", "content": "abc"}]))
    (folder := tmp_path / "given").mkdir()
    for path in (prices := tmp_path / "prices.bin", stock := folder / "stock.csv", written := folder / "written.log"):
        path.write_text("1")
    given = {"files": {"prices": [str(prices)], "folder": str(folder)}, "log": str(written)}
    run = begin(recipe := recipe | {"warmup": {"steps": 1, "data": data}, "env_args": given})
    edits = [
        (mine, "+ BONUS", "+ 0.5", "the file mine.py"),
        (mine, "update(rare=1)", "update(rare=2)", "the file mine.py"),
        (mine, "return 'registered'", "return 'edited'", "the file mine.py"),
        (helper, "0", "0.5", f"the file {helper.name}"),
        (data, "abc", "xyz", "warmup.data"),
        (prices, "1", "2", "prices.bin"),
        (stock, "1", "2", "stock.csv"),
        (run.recipe_file, "max_turn_tokens = 3", "max_turn_tokens = 4", "grpo.max_turn_tokens: 3 -> 4"),
    ]
    for path, old, new, named in edits:
        path.write_text((text := path.read_text()).replace(old, new))
        with pytest.raises(InputError, match=named):
            drillyard.train(**recipe)
        if path == run.recipe_file:
            with pytest.raises(InputError, match=named):
                drillyard.train(path, out=run.path)
        path.write_text(text)
    save_tiny(tmp_path / "model", initializer_range=0.1)
    with pytest.raises(InputError, match="the content of model"):
        drillyard.train(**recipe)
    with pytest.raises(InputError, match="have changed since"):
        drillyard.evaluate(recipe["env"], recipe["out"])
    save_tiny(tmp_path / "model")
    mine.write_text(mine.read_text() + "# A remark.\n")
    assert len(drillyard.train(**recipe).summary["stages"]) == 3


@pytest.mark.parametrize("kind", ["env", "reward_funcs"])
@pytest.mark.parametrize("has_inputs_file", [True, False])
def test_a_reward_that_changed_outside_any_file_is_found_by_scoring_again(tiny, tmp_path, kind, has_inputs_file):
    outside = {"bonus": 0}

    class Paid(Letters):
        def reward(self):
            return super().reward() + outside["bonus"]

    def paid(completions):
        return [len(completion) + outside["bonus"] for completion in completions]

    rows = {"reward_funcs": paid, "train_dataset": [{"prompt": f"Go {n}"} for n in range(20)]}
    recipe = {"model": tiny(), "grpo": GRPO, "warmup": {"steps": 0}, "eval": {"episodes": 2}, "out": tmp_path}
    begin(recipe := recipe | ({"env": Paid} if kind == "env" else rows))
    if not has_inputs_file:
        (tmp_path / "inputs.json").unlink()
    outside["bonus"] = 0.5
    with pytest.raises(InputError, match=r"for the same actions in task .* was .*, and is now"):
        drillyard.train(**recipe)
    outside["bonus"] = 0
    assert len(drillyard.train(**recipe).summary["stages"]) == 2


@pytest.mark.parametrize(
    "reward",
    [
        lambda completion_ids: [float(sum(ids)) for ids in completion_ids],
        lambda completions, trainer_state: [len(text) + trainer_state.global_step for text in completions],
        lambda completions: [len(text) / len(completions) for text in completions],
        lambda completions: [SystemRandom().random() for _ in completions],
    ],
    ids=["tokens", "steps", "group", "noise"],
)
def test_a_reward_that_reads_more_than_is_stored_does_not_stop_a_resume(tiny, tmp_path, reward):
    recipe = {"reward_funcs": reward, "train_dataset": [{"prompt": f"Go {n}"} for n in range(20)], "grpo": GRPO}
    begin(recipe := recipe | {"model": tiny(), "eval": {"episodes": 2}, "out": tmp_path})
    assert len(drillyard.train(**recipe).summary["stages"]) == 2


def test_a_run_that_lost_its_summary_is_not_trained_over(recipe):
    (begin(recipe).path / "summary.json").unlink()
    with pytest.raises(InputError, match="lost its summary"):
        drillyard.train(**recipe, seed=1)


def test_a_copy_that_is_ahead_is_not_overwritten(recipe, tmp_path):
    begin(recipe := recipe | {"checkpoint": {"copy_to": tmp_path / "copy"}})
    drillyard.train(**recipe | {"out": tmp_path / "copy"})
    with pytest.raises(InputError, match="is ahead of"):
        drillyard.train(**recipe)
    assert len(RunFolder(tmp_path / "copy").metrics()) == 4


def test_a_copy_whose_checkpoints_are_gone_is_not_overwritten(recipe, tmp_path):
    run = begin(recipe := recipe | {"checkpoint": {"copy_to": tmp_path / "copy", "every": 1}})
    for path in (run.path, tmp_path / "copy" / "checkpoints"):
        shutil.rmtree(path)
    before = (tmp_path / "copy" / "metrics.jsonl").read_bytes()
    with pytest.raises(InputError, match="checkpoints are gone"):
        drillyard.train(**recipe)
    assert before and (tmp_path / "copy" / "metrics.jsonl").read_bytes() == before


def test_an_error_of_the_system_keeps_its_own_cause(recipe, monkeypatch):
    def fail(*_):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr("drillyard.pipeline.stage_loop.StageLoop.finish", fail)
    with pytest.raises(RunError, match="Too many open files") as failure:
        drillyard.train(**recipe)
    assert "Cannot write" not in str(failure.value)


def test_a_torn_line_is_dropped_and_its_file_named(recipe, capsys):
    log = begin(recipe).path / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-40])
    run = RunFolder(drillyard.train(**recipe).folder)
    assert [row["step"] for row in run.metrics()] == [1, 3, 4] and f"{log} was cut" in capsys.readouterr().err


def test_a_rename_is_tried_again_and_pruning_never_fails(recipe, tmp_path, monkeypatch):
    run, refusals, replace = begin(recipe), [PermissionError(), PermissionError()], Path.replace

    def busy(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", busy)
    files.replace_file(tmp_path / "note", "whole")
    (run.checkpoints.folder / "01-grpo-000001").mkdir()
    refusals.append(PermissionError())
    monkeypatch.setattr(Path, "rename", busy)
    run.prune(1)
    assert (tmp_path / "note").read_text() == "whole" and len(run.checkpoints.all()) == 2


def test_solved_is_not_shown_unless_reported_or_given_a_threshold(recipe, capsys):
    run = drillyard.train(**recipe)
    assert [(stage["solved"], (stage["gain"] or {}).get("solved")) for stage in run.summary["stages"]] == [
        (None, None)
    ] * 2
    assert "solved not reported" in capsys.readouterr().err
    page = (run.folder / "report.html").read_text()
    assert "Not reported" in page and '"ending": "not solved"' not in page
    rates = [drillyard.evaluate(recipe["env"], "random", solved_at=at)["results"][0]["solved"]["mean"] for at in (5, 6)]
    assert rates == [1, 0]


def test_one_task_for_every_seed_is_not_called_held_out(recipe, tmp_path):
    (tmp_path / "mine.py").write_text(ENV.format(helper=f"bonus_{tmp_path.name}", shown="''"))
    write_report(run := RunFolder(drillyard.train(**recipe | {"check": True}).folder))
    assert "also trained on" in (page := run.report_file.read_text()) and "held-out episodes" not in page


def test_a_phase_trains_on_its_own_rows_less_those_held_out(tiny, tmp_path):
    rows = [{"prompt": f"first {n}"} for n in range(10)]
    phases = [{"steps": 1}, {"train_dataset": [*rows[:1], {"prompt": "second"}], "steps": 1, "tasks_per_step": 4}]
    values = {"train_dataset": rows[1:], "eval_dataset": rows[:1], "reward_funcs": length, "phases": phases}
    run = RunFolder(drillyard.train(model=tiny(), grpo=GRPO, eval={"episodes": 1}, out=tmp_path, **values).folder)
    assert {record["opening"][0]["content"] for record in run.episodes("phase-2", "train")} == {"second"}
    assert "phases.1.train_dataset" in stored_digests(run)


def test_an_environments_arguments_are_as_the_user_gave_them():
    given = {"files": {"main.py": "x"}, "prices": {1: {2.5: "y"}}}
    recipe = load_recipe({"model": "m", "env": "e", "env_args": given}, {"env_args.files.more": {"a.b": 1}})
    assert recipe.env_args == given | {"files": {"main.py": "x", "more": {"a.b": 1}}}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("grpo.steps = true", "steps must be a number"),
        ('chat_template = "~nobody_at_all/x"', "Cannot read"),
        pytest.param("seed = " + "[" * 5000, "nested too deeply", id="nested"),
    ],
)
def test_a_slip_in_a_recipe_gets_a_message(tiny, tmp_path, line, said):
    (tmp_path / "r.toml").write_text(f'model = "{tiny()}"\nenv = "tests.toys:Letters"\ncheck = false\n{line}')
    with pytest.raises(InputError, match=said):
        drillyard.train(tmp_path / "r.toml", out=tmp_path / "run")

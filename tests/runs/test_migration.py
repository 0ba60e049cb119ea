"""Run folders that earlier commits wrote. scripts/make_older_runs.py made them."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest

import drillyard
from drillyard.cli import compare
from drillyard.core.errors import InputError
from drillyard.pipeline.export.folder import export_run
from drillyard.pipeline.load import load_recipe, stored_recipe
from drillyard.report.html import write_report
from drillyard.runs import files
from drillyard.runs.folder import RunFolder

OLDER = Path(__file__).parent / "older"
RUNS = json.loads((OLDER / "runs.json").read_text().replace("FIXTURES", OLDER.as_posix()))

# Of each run's last finished stage: by (temperature, grammar), its old episodes' file. The headline is first.
PLAYED = {
    "a3788c1-stopped": {(1, False): "warmup.eval"},
    "67e1e46-stopped": {(0, False): "warmup.greedy.eval", (1, False): "warmup.eval"},
    "67e1e46-grammar": {(1, False): "grpo.no_grammar.eval", (1, True): "grpo.eval", (0, True): "grpo.greedy.eval"},
}


def copied(name, tmp_path):
    folder = RunFolder(shutil.copytree(OLDER / name, tmp_path / name))
    folder.recipe_file.write_text(folder.recipe_file.read_text().replace("FIXTURES", OLDER.as_posix()))
    return folder


@pytest.fixture(params=PLAYED)
def run(request, tmp_path):
    return copied(request.param, tmp_path)


def content(run):
    return {file.relative_to(run.path): file.read_bytes() for file in run.path.rglob("*") if file.is_file()}


def test_every_old_figure_keeps_its_true_decoding(run):
    stage = run.stages()[-1]
    results = {tuple(found["decoding"].values()): found for found in (stage, *stage.get("also", {}).values())}
    assert list(results) == list(PLAYED[run.path.name])
    assert stage["decoding"]["temperature"] == stored_recipe(run).eval.temperature
    for decoding, name in PLAYED[run.path.name].items():
        rewards = [
            json.loads(line)["reward"] for line in (run.path / f"episodes/{name}.jsonl").read_text().splitlines()
        ]
        assert results[decoding]["reward"]["mean"] == pytest.approx(fmean(rewards))
        assert run.file_of(results[decoding]).name == f"{name}.jsonl"
    for row in run.interim():
        assert (row["also"]["sampled"] if "also" in row else row)["decoding"] == {"temperature": 1, "grammar": False}


@pytest.mark.parametrize("called", [False, True])
def test_a_run_stopped_in_its_first_stage_is_greedy_from_then_on(tmp_path, called):
    run = RunFolder(shutil.copytree(OLDER / "67e1e46-grammar", tmp_path / "run"))
    summary, episodes = run.path / "summary.json", run.episodes_file("baseline", "eval")
    summary.write_text(json.dumps({"format": 1, "stages": json.loads(summary.read_text())["stages"][:1]}))
    if called:
        episodes.write_text(episodes.read_text().replace('"calls": []', '"calls": [{"name": "say"}]'))
    (baseline,) = run.stages()
    assert run.recipe()["eval"]["temperature"] == 0 and (baseline["reward"] is None) == called
    assert {found["decoding"]["grammar"] for found in baseline["also"].values()} == {called}
    write_report(run, plots=False)


def test_an_old_run_is_reported_compared_and_exported_without_being_changed(run, tmp_path, capsys):
    before = content(run)
    write_report(run, plots=False)
    compare.command([run.path, run.path])
    export_run(run, tmp_path / "export", merge=False, dtype=None, best=False)
    played = "greedy, no grammar" if run.path.name == "67e1e46-stopped" else "sampled at temperature 1, no grammar"
    assert f"<strong>{played}</strong>" in run.report_file.read_text() and played in capsys.readouterr().out
    assert f"as the model is exported ({played})" in (tmp_path / "export/README.md").read_text()
    assert run.checkpoint(best=True).is_dir() and content(run).items() >= before.items()


def test_an_old_run_goes_on_in_the_syntax_and_decoding_that_it_had(run, capsys):
    recipe, before, steps = RUNS[run.path.name]["recipe"], run.stages(), run.metrics()
    done = drillyard.train(recipe, out=run.path, grpo={"steps": 4}).summary
    assert json.loads((run.path / "summary.json").read_text()) == done and done["format"] == 2
    assert done["stages"][:-1] == before[: len(done["stages"]) - 1] and done["stages"][-1]["steps"] == 4
    assert done["stages"][-1]["decoding"] == before[-1]["decoding"] and run.metrics()[: len(steps)] == steps
    said, explored = capsys.readouterr().err, run.path.name == "67e1e46-grammar"
    assert "compact tool calls" in said and ("is gone" in said or "are gone" in said) == explored
    assert ("with the grammar, credit by turn" in said) == explored
    assert drillyard.train(recipe, out=run.path, grpo={"steps": 4}, tool_format="auto").summary == done


@pytest.mark.parametrize(("name", "own_recipe"), [("67e1e46-exploring", False), ("67e1e46-phases", True)])
def test_a_run_that_explored_goes_on_at_the_rate_that_it_had(name, own_recipe, tmp_path, capsys):
    """These were stopped in mid-stage, at a learning rate that was then the default."""
    run = copied(name, tmp_path)
    recipe, steps = run.recipe_file if own_recipe else RUNS[name]["recipe"], run.metrics()
    write_report(run, plots=False)
    export_run(run, tmp_path / "before", merge=False, dtype=None, best=False)
    drillyard.train(recipe, out=run.path)
    assert capsys.readouterr().err.count("grpo.exploration and grpo.revisits are gone") == 1
    longer = {"phases.1.steps" if stored_recipe(run).phases else "grpo.steps": 5}
    for _ in range(2):  # The first rewrites the stored recipe, and the second reads that.
        drillyard.train(RUNS[name]["recipe"], out=run.path, **longer)
    assert run.metrics()[: len(steps)] == steps and steps[-1]["learning_rate"] == 3e-4
    assert [(row["step"], row["learning_rate"]) for row in run.metrics()[len(steps) :]] == [(4, 3e-4), (5, 3e-4)]
    assert run.allows_response_template() == (name != "67e1e46-exploring")
    export_run(run, tmp_path / "after", merge=True, dtype=None, best=False)


def test_an_old_run_still_notices_that_its_weights_have_changed(tmp_path):
    run = copied("67e1e46-stopped", tmp_path)
    run.recipe_file.write_text(run.recipe_file.read_text().replace('model = "1edbc', 'model = "00000'))
    with pytest.raises(InputError, match="the content of model"):
        drillyard.train(run.recipe_file, out=run.path)


@pytest.mark.parametrize(
    ("removed", "now", "said"),
    [
        ({"digests": {"a.py": "1"}, "response_template": True, "lora.decoder_only": True, "grpo.revisits": 0}, {}, ""),
        ({"phases": [{"exploration": 0.5}]}, {"phases": [{}]}, "grpo.exploration and grpo.revisits are gone"),
        ({"response_template": False}, {}, "response_template is gone"),
        ({"lora.decoder_only": False}, {"lora.target_modules": ["all-linear"]}, "lora.decoder_only is gone"),
    ],
)
def test_a_users_recipe_loses_a_removed_key_and_is_told_if_it_had_an_effect(removed, now, said):
    base, notes = {"model": "m", "env": "ops"}, []
    assert load_recipe(base, removed, None, notes.append) == load_recipe(base, now)
    assert [note.startswith(said) for note in notes] == [True] * bool(said)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_migration_that_is_interrupted_loses_nothing(run, monkeypatch, failing):
    before, summary, moves, move = content(run), run.summary(), iter(range(9)), files.move

    def move_until_killed(source, target):
        if next(moves) == failing:
            raise KeyboardInterrupt
        move(source, target)

    monkeypatch.setattr(files, "move", move_until_killed)
    with pytest.raises(KeyboardInterrupt), RunFolder(run.path).locked():
        pass
    assert content(run).items() >= before.items()
    with RunFolder(run.path).locked():
        assert json.loads((run.path / "summary.json").read_text()) == summary
    assert (run.path / "summary.before-upgrade.json").read_bytes() == before[Path("summary.json")]

"""What a run folder may overwrite, and what may leave it."""

import json
import shutil
from dataclasses import replace
from random import Random
from statistics import fmean
from urllib.parse import quote_plus

import pytest
import tomli_w

from drillyard.cli import compare
from drillyard.core.episode import Episode, Outcome, Reply, Task, Turn
from drillyard.core.errors import InputError, describe
from drillyard.pipeline.export.card import model_card
from drillyard.pipeline.load import load_recipe, stored_recipe
from drillyard.report.history import History
from drillyard.report.html import write_report
from drillyard.runs import files
from drillyard.runs.checkpoints import Position
from drillyard.runs.folder import RunFolder
from drillyard.runs.public import hider, public_recipe
from drillyard.runs.results import ranking
from tests.report.kit import add_stage, add_step, episode

OURS = ["versions.json", "recipe.toml", "metrics.jsonl", "interim.jsonl", "answers.jsonl", "inputs.json", "report.html"]
OURS += ["trained_template.jinja", "start/notes", "checkpoints/notes", "episodes/notes", "report_plots/reward.png"]
OURS += ["compare.html"]


def content(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and file.name != ".lock"}


def new_run(path, **recipe):
    folder = RunFolder(path)
    folder.create(load_recipe({"model": "some/model", "env": "some.py:Env"} | recipe).to_toml(), None)
    return folder


def save(folder, step):
    position = Position(index=1, stage="grpo", step=step, seconds=1.0, logs=folder.log_sizes())
    folder.checkpoints.add(position, lambda _: None)
    return position.name


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("versions", [False, True])
def test_a_users_own_folder_is_refused_as_a_run_and_as_its_copy(tmp_path, name, versions):
    for own in [name, *["versions.json"] * versions]:
        (tmp_path / "mine" / own).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / own).write_text('{"drillyard": "1"}')
    before = content(tmp_path / "mine")
    with pytest.raises(InputError, match="would overwrite"):
        RunFolder(tmp_path / "mine").create("", None)
    with pytest.raises(InputError, match="would overwrite"):
        new_run(tmp_path / "run").copy_to(RunFolder(tmp_path / "mine"))
    assert content(tmp_path / "mine") == before


@pytest.mark.parametrize(("steps", "finished", "refused"), [(2, True, True), (9, False, True), (5, False, False)])
def test_a_run_whose_checkpoints_were_deleted_is_not_trained_over(tmp_path, steps, finished, refused):
    folder = new_run(tmp_path)
    for step in range(1, steps + 1):
        add_step(folder, step, [episode(0, True)])
    folder.write_stages([{"name": "grpo", "checkpoint": save(folder, steps)}] * finished)
    shutil.rmtree(folder.checkpoints.folder)
    before, said = content(tmp_path), ""
    try:
        with folder.locked():
            pass
    except InputError as error:
        said = str(error)
    assert ("checkpoints are gone" in said) == refused and content(tmp_path) == before


def test_a_copy_gets_only_what_is_new_and_follows_a_rewind(tmp_path, monkeypatch):
    folder, copy, whole = new_run(tmp_path / "run"), RunFolder(tmp_path / "copy"), []
    copy2, sizes = shutil.copy2, []
    monkeypatch.setattr(
        files.shutil, "copy2", lambda source, target: whole.append(source.name) or copy2(source, target)
    )
    for step in range(1, 9):
        add_step(folder, step, [episode(step, True)])
        sizes.append(folder.log_sizes())
        folder.copy_to(copy)
    assert len(whole) == len(set(whole)) and copy.metrics() == folder.metrics()
    folder.rewind_logs(sizes[3])
    for step in range(5, 11):
        add_step(folder, step, [episode(step, False)])
    folder.copy_to(copy)
    assert list(copy.episodes("grpo", "train")) == list(folder.episodes("grpo", "train"))


@pytest.mark.parametrize(
    "arguments",
    [
        {"apiKey": "hunter2-secret"},
        {"colour": "hunter2-secret"},
        {"headers": {"x-api-key": "hunter2-secret"}},
        {"headers": {"hunter2-secret": 1}},
        {"urls": ["https://example.org/?api_key=hunter2-secret"]},
    ],
)
@pytest.mark.parametrize("table", ["env_args", "phases", "envs"])
def test_no_text_of_env_args_leaves_the_run_folder(tmp_path, table, arguments):
    own = {"env_args": arguments | {"size": 31337}}
    recipe = {"env_args": own, "phases": {"phases": [own]}, "envs": {"env": None, "envs": [own | {"env": "ops"}]}}
    folder = new_run(tmp_path / "run", **recipe[table], warmup={"teacher": "http://me:hunter2@host/v1?key=hunter2"})
    quoted = "" if arguments.get("headers") == {"hunter2-secret": 1} else str(arguments)
    failed = Episode(task=Task(id="t"), outcome=Outcome.ENV_ERROR, error=f"refused {quoted}")
    for step in range(1, 7):
        add_step(folder, step, [failed, episode(0, True)])
    add_stage(folder, "grpo", [failed, episode(0, True)])
    write_report(folder, plots=False)
    compare.command([new_run(tmp_path / "other").path, folder.path])
    pages = [(folder.path / name).read_text() for name in ("report.html", "compare.html")]
    card = model_card(folder, stored_recipe(folder), save(folder, 6), merged=True)
    for text in (*pages, card, tomli_w.dumps(History.read(folder).recipe)):  # The last is what trackers get.
        assert "hunter2" not in text and "31337" in text


@pytest.mark.parametrize(
    "value",
    [
        "hunter2-secret",
        "Bearer hunter2-secret",
        "https://example.org/s?page=2&api_key=hunter2-secret",
        "postgres://me:hunter2-secret@db/shop",
        "host=db user=me password=hunter2-secret dbname=shop",
    ],
)
def test_a_key_that_an_error_a_result_or_a_prompt_quotes_on_its_own_is_hidden(tmp_path, value):
    folder = new_run(tmp_path, env_args={"access": value, "level": "medium"})
    said = "invalid token hunter2-secret at medium load"
    failed = Episode(task=Task(id="t"), outcome=Outcome.ENV_ERROR, error=said)
    turn = Turn(reply=Reply(text="Go"), results=({"role": "tool", "content": said},))
    add_stage(folder, "grpo", [failed, replace(episode(0, True), turns=(turn,))])
    folder.write_rendered([(said, False)])
    write_report(folder, plots=False)
    page = folder.report_file.read_text()
    assert "hunter2" not in page and "invalid token (not shown) at medium load" in page


@pytest.mark.parametrize("spelled", [quote_plus, json.dumps, repr, lambda key: describe(ValueError(key))])
@pytest.mark.parametrize("key", ["hunter2/a+b==", 'hunter2"a\\b', "-- KEY --\nhunter2\n-- END --\n"])
def test_a_key_is_hidden_in_the_spellings_that_code_gives_it(key, spelled):
    for recipe in ({"env_args": {"access": key}}, {"vllm": {"engine_args": {"hf_token": key}}}):
        assert "hunter2" not in hider(recipe)(f"refused {spelled(key)}") + str(public_recipe(recipe))


@pytest.mark.parametrize("suffix", ["-keep-1", "-20261230", "-copy-000001"])
def test_a_checkpoint_that_the_user_saved_under_another_name_is_neither_pruned_nor_resumed(tmp_path, suffix):
    folder = new_run(tmp_path)
    first = folder.checkpoints.folder / save(folder, 2)
    saved = shutil.copytree(first, first.with_name(first.name + suffix))
    newest = [save(folder, step) for step in (4, 6)][-1]
    folder.prune(1)
    assert saved.exists() and [path.name for path in folder.checkpoints.all()] == [newest]


def test_an_argument_that_the_user_lists_is_shown(tmp_path):
    folder = new_run(tmp_path, env_args={"level": "hard", "key": "hunter2"}, publish_env_args=["level"])
    assert History.read(folder).recipe["env_args"] == {"level": "hard", "key": "(not shown)"}


def test_the_best_of_equal_checkpoints_is_not_reported_too_high():
    rng, reported = Random(0), []
    for _ in range(60):
        plays = [[float(rng.random() < 0.5) for _ in range(48)] for _ in range(10)]
        rows = [ranking([{"task": str(n), "reward": r, "solved": None} for n, r in enumerate(own)]) for own in plays]
        reported.append(max(rows, key=lambda row: row["selection"])["confirmation"]["reward"]["mean"])
    assert fmean(reported) == pytest.approx(0.5, abs=0.04)


def test_the_best_checkpoint_has_few_exclusions_and_its_card_gives_the_other_half(tmp_path):
    folder = new_run(tmp_path)
    for step, (solved, failed) in enumerate([(30, 0), (48, 28), (10, 0)], 1):
        ends = [Outcome.ENV_ERROR if n < failed else Outcome.FINISHED for n in range(48)]
        add_stage(folder, f"phase-{step}", [episode(n, n < solved, outcome=end) for n, end in enumerate(ends)])
        *earlier, last = folder.stages()
        folder.write_stages([*earlier, last | {"checkpoint": save(folder, step)}])
    best = folder.checkpoint(best=True).name
    chosen, last = (
        model_card(folder, stored_recipe(folder), name, merged=True, best=name == best)
        for name in (best, save(folder, 3))
    )
    assert best.endswith("1") and "(this model) | 24 |" in chosen and "| 48 |" not in chosen
    assert "| phase-2 | 48 | 28 excluded |" in last and "phase-2 against phase-1: no verdict" in last

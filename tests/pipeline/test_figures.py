"""A figure describes the model that is exported."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import drillyard
from drillyard import Task
from drillyard.cli import evaluate as eval_command
from drillyard.cli import report as report_command
from drillyard.core.episode import Outcome
from drillyard.core.errors import InputError
from drillyard.pipeline.export.card import model_card
from drillyard.pipeline.load import load_recipe, stored_recipe
from drillyard.report.wording import verdicts
from drillyard.runs.folder import RunFolder
from tests.report.kit import add_stage, disagreeing_run, episode, new_run
from tests.toys import Guess, Letters

GRPO = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "max_turn_tokens": 4}


class Sorted(Letters):
    def tasks(self, split):
        return [replace(task, data={"kind": ["even", "odd"][task.seed % 2]}) for task in super().tasks(split)[:6]]


class Lookup(Letters):
    def __init__(self, table, note):
        super().__init__(note)
        self.rows = Path(table).read_text().split()

    def tasks(self, split):
        return [Task(id=f"{split}-{row}", seed=int(row) + 100 * (split == "eval")) for row in self.rows]


@pytest.fixture
def train(tiny, tmp_path):
    def run(**overrides):
        recipe = {
            "model": tiny(),
            "env": Sorted,
            "warmup": {"steps": 0},
            "grpo": GRPO,
            "eval": {"episodes": 3},
            "check": False,
        }
        return RunFolder(drillyard.train(recipe, out=tmp_path / "run", **overrides).folder)

    return run


def decodings(stage):
    return [tuple(found["decoding"].values()) for found in (stage, *stage.get("also", {}).values())]


def test_a_model_that_calls_only_under_the_grammar_is_not_reported_as_calling(train):
    run = train(env="tests.toys:Guess", grpo={"max_turn_tokens": 90, "max_turns": 1})
    stage = run.stages()[-1]
    assert decodings(stage) == [(0, False), (0, True), (1, True)]
    assert stage["well_formed"] == 0 < stage["also"]["sampled"]["well_formed"]
    assert [tool["function"]["name"] for tool in next(run.episodes_of(stage))["tools"]] == ["echo", "answer"]
    (again,) = drillyard.evaluate(Guess, run.path, episodes=3)["results"]
    assert (again["reward"], again["well_formed"]) == (stage["reward"], 0) and run.metrics()[0]["peak_gib"] > 0.01


@pytest.mark.parametrize(
    ("settings", "played"),
    [({}, [(0, False), (1, False)]), ({"also": []}, [(0, False)]), ({"temperature": 1}, [(1, False)])],
)
def test_no_way_of_playing_is_repeated_and_the_others_can_be_left_out(train, settings, played):
    assert [decodings(stage) for stage in train(eval=settings).stages()] == [played, played]


def test_a_stage_that_is_better_sampled_and_worse_greedily_is_worse(tmp_path):
    (line,) = verdicts(disagreeing_run(tmp_path).stages())
    assert line.startswith("grpo against baseline: worse") and "better only in a way that the export is not" in line


@pytest.mark.parametrize(("failed", "said"), [(2, "better"), (3, "no verdict"), (28, "no verdict"), (48, "no task")])
def test_past_a_small_share_of_exclusions_there_is_no_verdict(tmp_path, capsys, failed, said):
    folder = new_run(tmp_path)
    add_stage(folder, "baseline", [episode(n, False) for n in range(48)])
    ends = [Outcome.ENV_ERROR if n < failed else Outcome.FINISHED for n in range(48)]
    add_stage(folder, "grpo", [episode(n, True, outcome=end) for n, end in enumerate(ends)])
    report_command.command(tmp_path)
    shown = capsys.readouterr().out
    assert f"grpo against baseline: {said}" in shown and f"{failed} of 48 episodes excluded" in shown
    assert ("Better after" in folder.report_file.read_text()) == (said == "better")


def test_each_value_of_a_key_gets_its_figure_and_the_page_is_kept_current(train, tmp_path, capsys):
    pages = []
    look = [lambda event: event["event"] == "step" and pages.append((tmp_path / "run/report.html").read_text())]
    run = train(eval={"episodes": "all", "by": "kind"}, callbacks=look)
    assert {value: found["episodes"] for value, found in run.stages()[-1]["by"]["kind"].items()} == {
        "even": 3,
        "odd": 3,
    }
    report_command.command(run.path)
    assert "kind = odd: reward" in capsys.readouterr().out and "By kind" in run.report_file.read_text()
    assert "The run goes on" in pages[0] and "1 steps" in pages[0] and "goes on" not in run.report_file.read_text()


def test_eval_breaks_figures_down_and_keeps_its_episodes(tmp_path, capsys):
    arguments = {"episodes": "all", "by": "difficulty", "out": tmp_path / "out"}
    eval_command.command("ops", ["oracle"], ["difficulty=all"], **arguments | {"episodes": "12"})
    (found,) = json.loads((tmp_path / "out/results.json").read_text())["results"]
    assert len((tmp_path / "out" / found["episodes_file"]).read_text().splitlines()) == 12
    assert "difficulty = hard: reward" in capsys.readouterr().out
    with pytest.raises(InputError, match="is not empty"):
        drillyard.evaluate("ops", "oracle", **arguments)


def test_a_key_that_no_task_has_is_refused_before_any_work(train, tmp_path):
    with pytest.raises(InputError, match=r"eval\.by: none of the 3 tasks.*Did you mean 'kind'"):
        train(eval={"by": "kinds"})
    with pytest.raises(InputError, match="Did you mean 'kind'"):
        drillyard.evaluate(Sorted, "oracle", by="kinds")
    assert not RunFolder(tmp_path / "run").exists()


@pytest.mark.parametrize("episodes", [True, False, -1, 2.5, "some"])
def test_episodes_must_be_a_count(episodes):
    with pytest.raises(InputError, match=r"eval.*episodes.* must be a.* number"):
        load_recipe("ops", {"eval.episodes": episodes})


def test_an_environments_file_is_found_from_another_directory_and_other_text_is_left(train, tmp_path, monkeypatch):
    (tmp_path / "easy").mkdir()
    (tmp_path / "rows.txt").write_text("1 2 3")
    given = {"env": Lookup, "env_args": {"table": "rows.txt", "note": "easy"}}
    monkeypatch.chdir(tmp_path)
    run = train(**given)
    monkeypatch.chdir(tmp_path / "easy")
    assert stored_recipe(run).env_args == {"table": str(tmp_path / "rows.txt"), "note": "easy"}
    assert train(**given, grpo={"steps": 2}).stages()[-1]["steps"] == 2


def test_a_stage_that_never_reached_solved_counts_as_solving_nothing_once_another_does(train):
    class Quiet(Sorted):
        def reward(self):
            if self.text.isascii() and self.text.isalpha():
                self.solved = True
            return 0.5

    warming = {"steps": 12, "learning_rate": 0.03}
    baseline, warmup = train(env=Quiet, warmup=warming, grpo={"steps": 0, "max_turn_tokens": 6}).stages()
    assert (baseline["solved"]["mean"], warmup["solved"]["mean"], warmup["gain"]["solved"]["mean"]) == (0, 1, 1)


def test_a_held_out_loss_is_shown_where_nothing_is_played(tmp_path, capsys):
    folder = new_run(tmp_path)
    stage = {"steps": 0, "seconds": 1.0, "reward": None, "solved": None, "gain": None, "checkpoint": None}
    losses = {"baseline": 2.5, "warmup": 0.125}
    stages = [stage | {"name": name, "kind": name, "held_out_loss": loss} for name, loss in losses.items()]
    folder.write_stages([stages[0], stages[1] | {"checkpoint": "01-warmup-000001"}])
    report_command.command(tmp_path)
    card = model_card(folder, stored_recipe(folder), "01-warmup-000001", merged=True)
    assert all(
        "0.125" in text and "2.500" in text for text in (capsys.readouterr().out, folder.report_file.read_text(), card)
    )

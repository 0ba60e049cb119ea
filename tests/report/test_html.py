import json
import re
from time import process_time

import pytest

from drillyard.core.episode import Outcome
from drillyard.report import charts, selection
from drillyard.report.history import History
from drillyard.report.html import write_report
from drillyard.runs.files import to_jsonl
from drillyard.runs.records import read_heads, read_record, record_of
from tests.cli.kit import drillyard
from tests.report.kit import HOSTILE, add_stage, add_step, episode, learned_run, metrics, new_run


def page_of(folder):
    write_report(folder, plots=False)
    page = folder.report_file.read_text(encoding="utf-8")
    return page, json.loads(re.search(r'id="data">(.*?)</script>', page)[1])


@pytest.mark.parametrize(
    ("solved", "verdict"), [(18, "Better after"), (11, "No detectable change after"), (2, "Worse after")]
)
def test_the_verdict_follows_the_paired_interval(tmp_path, solved, verdict):
    folder = new_run(tmp_path)
    add_stage(folder, "baseline", [episode(n, n < 10) for n in range(20)])
    add_stage(folder, "grpo", [episode(n, n < solved) for n in range(20)])
    assert verdict in page_of(folder)[0]


def test_a_run_has_a_report_at_any_moment(tmp_path):
    folder = new_run(tmp_path)
    assert "No verdict" in page_of(folder)[0]
    add_stage(folder, "baseline", [episode(0, False)])
    assert "one task: no interval" in page_of(folder)[0]
    add_step(folder, 1, [episode(0, False, outcome=Outcome.ENV_ERROR)], logprob_gap=None)
    for log in ("metrics.jsonl", "episodes/grpo.train.jsonl"):
        with (tmp_path / log).open("a") as file:
            file.write('{"step": 2, "half a li')
    page, data = page_of(folder)
    assert "grpo is unfinished, at step 1" in page and [each["total"] for each in data["sets"]] == [1, 1]


def test_the_command_writes_the_page_and_the_plots_under_any_locale(tmp_path):
    folder = learned_run(tmp_path, HOSTILE)
    done = drillyard("report", tmp_path, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert (done.returncode, done.stderr) == (0, "") and "grpo against baseline: better" in done.stdout
    plots = {path.stem: path.read_bytes()[:4] for path in (tmp_path / "report_plots").iterdir()}
    assert plots == {chart.name: b"\x89PNG" for chart in charts.charts(History.read(folder))} and "parts" in plots
    (tmp_path / "metrics.jsonl").write_text("not JSON\n")
    done = drillyard("report", tmp_path)
    assert done.returncode == 2 and "is damaged" in done.stderr and "Traceback" not in done.stderr


def test_heads_are_the_records_less_their_text(tmp_path):
    tricky = record_of(episode(1, True, text=', "opening": [')) | {"parts": {"a": 1.0, "opening": 2.0}}
    records = [tricky, record_of(episode(2, False, text=HOSTILE, outcome=Outcome.ENV_ERROR))]
    (path := tmp_path / "log").write_text(to_jsonl(records))
    for record, (place, head) in zip(records, read_heads(path), strict=True):
        assert head | {key: record[key] for key in ("opening", "tools", "turns")} == read_record(path, place) == record
        assert "turns" not in head


def test_charts_put_each_step_and_evaluation_in_its_stages_band(tmp_path):
    folder = learned_run(tmp_path)
    folder.log_interim(folder.stages()[0] | {"stage": "grpo", "step": 3})
    for step in (1, 2):
        add_step(folder, step, [episode(0, True)], stage="later")
    reward = charts.charts(History.read(folder))[0]
    assert [(band.name, band.start, band.end) for band in reward.bands] == [("grpo", 0, 0.75), ("later", 0.75, 1)]
    points = [point for run in reward.lines[0].runs for point in run]
    assert points == [pytest.approx((n / 8, row["reward"])) for n, row in enumerate(folder.metrics(), 1)]
    assert [mark.x for mark in reward.marks] == [0, 0.375, 0.75]
    assert "grpo, step 3" in page_of(folder)[0]


@pytest.mark.parametrize("reward", [0.0, -3.0, 1e-9, 2e7])
def test_an_axis_holds_rewards_of_any_size(reward):
    chart = charts.charts(History(steps={"grpo": [metrics(1, reward=reward)]}))[0]
    assert min(chart.ticks) <= reward <= max(chart.ticks) and 2 <= len(set(chart.ticks.values())) <= 9


def test_100_000_episodes_make_a_small_page_quickly_and_the_rare_one_is_in_it(tmp_path):
    folder = learned_run(tmp_path)
    lines = to_jsonl({"step": 1} | record_of(episode(n, n % 2 == 0)) for n in range(1000))
    rare = to_jsonl([{"step": 2} | record_of(episode(7, False, text="!" * 10**6, outcome=Outcome.ENV_ERROR))])
    (tmp_path / "episodes/long.train.jsonl").write_text(lines * 37 + rare + lines * 63)
    row = metrics(1, stage="long")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(to_jsonl(row | {"step": step} for step in range(1, 3126)))
    started = process_time()
    page, data = page_of(folder)
    assert process_time() - started < 10 and len(page) < 300_000
    kept = data["sets"][-1]
    assert kept["total"] == 100_001 and len(kept["episodes"]) == 2 * selection.MOST_OF_AN_ENDING + 1
    assert kept["episodes"][0]["ending"] == "excluded" and "characters are left out" in page


def test_held_out_episodes_are_kept_in_pairs_within_the_room(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "HELD_OUT_CHARACTERS", 5000)
    folder = new_run(tmp_path)
    add_stage(folder, "baseline", [episode(n, n == 90) for n in range(100)])
    add_stage(folder, "grpo", [episode(n, n != 70) for n in range(100)])
    data = page_of(folder)[1]
    before, after = ([each["task"] for each in found["episodes"]] for found in data["sets"])
    assert before == after and {"task-70", "task-90"} <= set(before) and len(before) < 20 and len(data["tasks"]) == 100

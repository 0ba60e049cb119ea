import re

from drillyard.cli import compare
from drillyard.report.charts import overlaid
from drillyard.report.history import History
from tests.report.kit import add_stage, add_step, episode, new_run


def run_on(path, tasks):
    folder = new_run(path)
    add_step(folder, 1, [episode(0, True)], stage="warmup", kind="warmup", loss=2.0, reward=None)
    add_step(folder, 1, [episode(0, True)], loss=0.0)
    add_stage(folder, "grpo", [episode(n, n % 2 == 0) for n in tasks])
    return folder


def test_runs_that_share_no_task_cannot_be_compared_and_get_no_bars(tmp_path, capsys):
    compare.command([run_on(tmp_path / "a", range(10)).path, run_on(tmp_path / "b", range(10, 20)).path])
    page = (tmp_path / "b/compare.html").read_text()
    assert "cannot be compared" in capsys.readouterr().out.splitlines()[0]
    assert re.search("<h2.*>(.*):", page)[1] == "Cannot be compared" and 'class="bars"' not in page


def test_every_run_has_its_own_curve_and_stages_stay_apart(tmp_path):
    runs = {str(n): History.read(run_on(tmp_path / str(n), range(4))) for n in range(11)}
    reward, *_, loss = overlaid(runs)
    assert len({line.colour for line in reward.lines}) == len(loss.lines) == 11
    assert [band.name for band in (*reward.bands, *loss.bands)] == ["grpo", "warmup"]

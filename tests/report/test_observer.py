import io

import pytest
from rich.console import Console

from drillyard.core.errors import InputError, RunError
from drillyard.report import terminal
from drillyard.report.history import History
from drillyard.report.live import Status, panel
from drillyard.report.terminal import Pace, Terminal
from drillyard.runs.folder import RunFolder
from drillyard.runs.records import record_of
from tests.report.kit import HOSTILE, SHOWN, episode, learned_run
from tests.toys import Letters


class Hostile(Letters):
    def reset(self, task):
        return HOSTILE


def test_a_log_gets_plain_lines_with_a_sample_and_periodic_evaluations(train, capsys):
    run = train(env=Hostile, eval={"episodes": 2, "every": 2})
    said = capsys.readouterr().err
    (line,) = [line for line in said.splitlines() if line.startswith("grpo 3/3  0:00:00 left  reward")]
    assert all(word in line for word in ("solved", "flat groups", "well-formed"))
    assert said.count("Sample from step") == 1 and f"user: {SHOWN}" in said and "\x1b" not in said
    assert "grpo, step 2: reward" in said and "grpo, step 2" in run.report_file.read_text(encoding="utf-8")


def test_a_terminal_gets_a_panel_in_place_of_lines_and_its_cursor_back(train, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    train(env=Hostile, eval={"episodes": 2})
    said = capsys.readouterr().err
    assert "Stage 2 of 2" in said and "grpo 3/3  0:00:00 left" not in said and "\x1b[2J" not in said
    assert said.rindex("\x1b[?25h") > said.rindex("\x1b[?25l")


@pytest.mark.parametrize(("encoding", "trend"), [("utf-8", "▁▂▄▅▇█"), ("ascii", "_.-=*#")])
def test_the_panel_shows_the_stage_its_trends_and_text_as_text(tmp_path, encoding, trend):
    status = Status(history=History.read(learned_run(tmp_path)), names=["baseline", "grpo"], stage="grpo")
    status.training, status.faults = Pace("grpo", 10, done=6), {"cut": "Episodes are cut. More words."}
    status.sample = {"step": 6} | record_of(episode(1, True, text=HOSTILE))
    screen, shown = Terminal(), io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    screen.console = Console(file=shown, width=200)
    screen.console.print(panel(status, screen))
    shown.seek(0)
    lines = [" ".join(line.split()) for line in shown]
    assert {"Stage 2 of 2", f"reward 0.975 {trend}", "errors 0", "! Episodes are cut"} <= set(lines)
    assert f"model: answer right 1{SHOWN}".encode(encoding, "backslashreplace").decode() in lines
    assert any(line.startswith("Held out (grpo): reward 0.889") for line in lines)


@pytest.fixture
def now(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(terminal, "monotonic", lambda: now[0])
    return now


def test_time_left_waits_for_a_whole_wave_of_episodes(now):
    pace = Pace("evaluating", 192, at_once=64)
    now[0] = 100.0
    pace.advance()
    assert pace.text() == "1/192  0:01:40 so far"
    for _ in range(63):
        pace.advance()
    assert pace.text() == "64/192  0:03:20 left"


def test_time_left_counts_only_the_steps_since_a_resume(now):
    pace = Pace("grpo", 10, done=6)
    now[0] = 30.0
    pace.advance()
    now[0] = 40.0
    assert pace.text() == "7/10  0:01:20 left"


def test_callbacks_hear_what_is_logged_in_order_and_cannot_change_it(train):
    events = []
    run = train(eval={"episodes": 2, "every": 2}, callbacks=[lambda event: event.clear(), events.append])
    assert [event.pop("event") for event in events] == ["stage", "step", "step", "evaluation", "step", "stage"]
    steps = [event for event in events if event.pop("diagnoses", None) is not None]
    assert (steps, [events[3]], [events[0], events[5]]) == (run.metrics(), run.interim(), run.stages())


def test_a_callback_that_raises_stops_the_run_where_it_resumes(train, tmp_path):
    def stop(event):
        if event["step"] == 2:
            raise OSError("enough")

    with pytest.raises(RunError, match="The callback stop raised OSError: enough"):
        train(callbacks=[stop])
    assert "unfinished, at step 2" in RunFolder(tmp_path / "run").report_file.read_text(encoding="utf-8")
    events = []
    train(callbacks=[events.append])
    assert [event.get("step") for event in events] == [3, None]


@pytest.mark.parametrize("callbacks", [print, [object()]])
def test_callbacks_that_are_not_a_list_of_functions_are_refused(train, callbacks):
    with pytest.raises(InputError, match="list of functions"):
        train(callbacks=callbacks)


def test_a_report_that_cannot_be_written_does_not_stop_the_run(train, monkeypatch, capsys):
    monkeypatch.setattr("drillyard.report.html.charts", lambda _: 1 / 0)
    assert len(train(eval={"episodes": 2}).stages()) == 2
    assert "the report was not written. ZeroDivisionError" in capsys.readouterr().err

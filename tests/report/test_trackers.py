import os
import threading

import pytest
from accelerate import tracking

from drillyard.core.errors import InputError, RunError
from drillyard.report import trackers


@pytest.fixture(scope="module")
def store():
    """trackio's real local store, in the folder that tests/conftest.py gave it."""
    storage = pytest.importorskip("trackio.sqlite_storage").SQLiteStorage
    assert storage.get_project_db_path("drillyard").is_relative_to(os.environ["TRACKIO_DIR"])
    return storage


def test_trackio_holds_one_run_with_every_step_across_a_resume(train, store):
    def stop(event):
        if event["kind"] == "grpo" and event.get("step") == 1:
            raise ValueError("a break")

    recipe = {"report_to": "trackio", "warmup": {"steps": 2}, "eval": {"episodes": 2}}
    with pytest.raises(RunError, match="a break"):
        train(callbacks=[stop], **recipe)
    run = train(**recipe)
    (name,) = store.get_runs("drillyard")

    def series(key):
        return [(row["step"], row[key]) for row in store.get_logs("drillyard", name) if key in row]

    assert series("warmup/loss") == [(row["step"], row["loss"]) for row in run.metrics()[:2]]
    assert series("train/reward") == [(2 + row["step"], row["reward"]) for row in run.metrics()[2:]]
    assert series("eval/reward") == list(zip((0, 2, 5), (s["reward"]["mean"] for s in run.stages()), strict=True))
    assert name.startswith("run-") and store.get_run_config("drillyard", name)["grpo"]["group_size"] == 3


def test_tensorboard_events_lie_in_the_run_folder(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(report_to=["tensorboard"])
    found = events.EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/reward")
    assert [(each.step, each.value) for each in found] == [
        (r["step"], pytest.approx(r["reward"])) for r in run.metrics()
    ]


def test_wandb_offline_writes_the_steps(train, tmp_path, monkeypatch, capsys):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    for name in ("STATS", "MACHINE_INFO"):  # Nothing may probe the machine or reach a network.
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")
    monkeypatch.setattr("sys.argv", ["drillyard", "--set", "env_args.key=hunter2"])
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    try:
        run = train(report_to="wandb")
    finally:
        wandb.teardown()
    (log,) = run.path.glob("wandb/offline-run-*/*.wandb")
    assert b"hunter2" not in log.read_bytes()
    assert log.read_bytes().count(b"train/reward") >= 3 and "without the tracker" not in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["missing", "start", "log", "finish", "hangs"])
def test_a_failing_tracker_costs_one_warning(train, monkeypatch, capsys, fault):
    over = threading.Event()

    class Failing:
        def __init__(self, *_):
            pass

        def __getattr__(self, method):
            if method == fault:
                raise ConnectionError("no network")
            return lambda *_, **__: fault == "hangs" and over.wait(120)

    monkeypatch.setattr(tracking, "TensorBoardTracker", Failing)
    monkeypatch.setattr(trackers, "find_spec", lambda _: None if fault == "missing" else object())
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.1 if fault == "hangs" else 30)
    try:
        assert len(train(report_to="tensorboard").metrics()) == 3
    finally:
        over.set()
    said = capsys.readouterr().err
    assert said.count("goes on without the tracker tensorboard") == 1
    assert {"missing": "pip install tensorboard", "hangs": "did not finish"}.get(fault, "no network") in said


def test_a_misspelled_tracker_is_refused_and_a_resumed_run_may_change_its_trackers(train, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'trackio'"):
        train(report_to="trakio")
    assert not (tmp_path / "run").exists()
    assert train().metrics() == train(report_to="none").metrics()

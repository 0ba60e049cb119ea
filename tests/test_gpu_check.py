"""benchmarks/gpu_check.py, in its small size on the CPU."""

from functools import partial
from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return import_module("gpu_check")


@pytest.mark.slow
def test_it_passes_and_prints_only_a_table(check, capsys):
    assert check.main(["--small", "--device", "cpu"]) == 0
    rows = dict(
        line.strip("| ").split(" | ") for line in capsys.readouterr().out.replace("|---|---|\n", "").splitlines()
    )
    assert "skipped" in rows["GPU tests"] and "token tree" in rows["Backend"]
    assert all(rows[name].endswith("x") for name in check.WORK)


def test_it_fails_if_the_reward_does_not_rise(check, capsys, monkeypatch):
    monkeypatch.setattr(check, "learning", partial(check.learning, learning_rate=1e-9))
    monkeypatch.setattr(check, "gpu_tests", lambda _: ("GPU tests", "", True))
    monkeypatch.setattr(check, "timings", lambda *_, tasks: [])
    assert check.main(["--small", "--device", "cpu"]) == 1
    assert "| Held-out reward under GRPO | **Failed:**" in capsys.readouterr().out

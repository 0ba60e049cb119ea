import json
import subprocess
import sys

import pytest

from tests.cli.kit import drillyard, in_process

NOISY = """
import os
from tests.toys import Letters

print("at import")

class Noisy(Letters):
    def reset(self, task):
        print("from Python")
        os.system("echo from a child")
        return "Go"
"""


def test_eval_prints_the_contracts_json():
    done = drillyard("eval", "ops", "-e", "difficulty=hard", "--policy", "random", "--policy", "oracle", "--json")
    found = json.loads(done.stdout)
    assert [(r["policy"], r["episodes"], r["errors"]) for r in found["results"]] == [
        ("random", 48, 0),
        ("oracle", 48, 0),
    ]
    assert found["results"][1]["solved"]["mean"] == 1
    assert found["difference"]["reward"]["low"] > 0.5 and set(found["difference"]["solved"]) == {"mean", "low", "high"}


def test_json_is_alone_on_standard_output(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    done = drillyard("eval", f"{tmp_path}/noisy.py:Noisy", "--policy", "oracle", "--episodes", "all", "--json")
    assert json.loads(done.stdout)["results"][0]["episodes"] == 40
    assert "difference" not in done.stdout and "from a child" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "opps"], "Did you mean 'ops'"),
        (["train", "Makefile"], "not valid TOML"),
        (["train", "ops", "--set", "grpo.stepz=1"], "Did you mean 'steps'"),
        (["train", "ops", "--set", "env=[red]\x1b[2J"], "'[red]\\x1b[2J'"),
        (["train", "ops", "--set", "model=no such model"], "Cannot load model 'no such model'"),
        (["eval", "ops", "--policy", "oracle", "--episodes", "0"], "episodes"),
        (["eval", "ops", "--policy", "oracle", "-e", "difficulty=eazy"], "Did you mean 'easy'"),
        (["report", "tests"], "not a run folder"),
    ],
)
def test_bad_input_exits_2_with_one_message(arguments, message, tmp_path):
    done = drillyard(*arguments, *(["--out", tmp_path / "run"] if arguments[0] == "train" else []))
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_a_run_that_cannot_go_on_exits_1_with_the_cause():
    done = drillyard("eval", "tests.toys:BrokenGrader", "--policy", "oracle")
    assert done.returncode == 1 and "the grader is down" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_train_prints_its_verdict_and_report_rewrites_the_page(tiny, tmp_path):
    settings = [f"model={tiny()}", "warmup.steps=1", "grpo.steps=1", "grpo.max_turn_tokens=4", "eval.episodes=3"]
    done = in_process("train", "ops", "--out", tmp_path, *(part for setting in settings for part in ("--set", setting)))
    assert done.exit_code == 0 and "grpo against warmup: no detectable change" in done.stdout
    assert "of turns well-formed" in done.stdout and "grpo 1/1  0:00:00 left" in done.stderr
    (tmp_path / "report.html").unlink()
    assert drillyard("report", tmp_path).returncode == 0 and (tmp_path / "report.html").exists()


def test_scripted_evaluation_never_imports_torch():
    code = (
        "import sys, drillyard, drillyard.cli.main; drillyard.evaluate('ops', 'oracle'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"

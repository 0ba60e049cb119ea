"""The script that turns public data into a log."""

import subprocess
import sys

from drillyard.envs.calls.env import Calls
from tests.cli.kit import ROOT


def test_the_script_repeats_exactly_and_writes_varied_rows_that_fit_their_schemas(tmp_path, shared_data):
    logs = [tmp_path / name for name in ("one.jsonl", "two.jsonl")]
    for log in logs:
        script = [
            sys.executable,
            ROOT / "benchmarks/calls_log.py",
            shared_data / "seal-tools",
            shared_data / "sgd/train",
        ]
        subprocess.run([*script, "--generated=100", "--written=200", "--out", log], check=True)
    assert logs[0].read_bytes() == logs[1].read_bytes()
    env = Calls(eval_data=str(logs[0]))  # It refuses a call that does not fit its tool.
    assert {task.data["expects"] for task in env.tasks("eval")} == {"no call", "one call", "several calls"}
    kinds = set()
    for task in env.tasks("eval"):
        env.reset(task)
        kinds |= {type(value) for call in next(env.oracle()).calls for value in call.arguments.values()}
    assert kinds == {str, int, float, bool, list, dict}

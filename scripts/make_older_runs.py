"""Have earlier commits write the small run folders in tests/runs/older, which the tests of the migration open.

Run it from the repository's root. It leaves alone those that are there. In each recipe.toml the folder's own path is
replaced by `FIXTURES`, and the report is deleted for its size. All else is as the commit wrote it.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

FIXTURES = Path("tests/runs/older").resolve()

# In the earlier commit: train, and stop as a failure would after a step of GRPO.
TRAIN = """
import json, sys
import drillyard

def stop(event):
    assert (event["event"], event.get("stage"), event.get("step")) != ("step", "grpo", run["stop_after"])

for out, run in json.loads(sys.argv[1]).items():
    try:
        drillyard.train(run["recipe"], out=out, callbacks=[stop])
    except RuntimeError as error:
        assert "callback" in str(error), error
"""


def main() -> None:
    if not (FIXTURES / "model").exists():
        sys.path.insert(0, ".")
        from tests.tiny import save_tiny

        save_tiny(FIXTURES / "model", hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    planned = json.loads((FIXTURES / "runs.json").read_text(encoding="utf-8").replace("FIXTURES", FIXTURES.as_posix()))
    for commit in dict.fromkeys(run["commit"] for run in planned.values()):
        runs = {FIXTURES / name: run for name, run in planned.items() if run["commit"] == commit}
        if runs := {str(out): run for out, run in runs.items() if not out.exists()}:
            train_at(commit, runs)
        for out in map(Path, runs):
            shutil.rmtree(out / "report_plots", ignore_errors=True)
            for name in ("report.html", ".lock"):
                (out / name).unlink(missing_ok=True)
            recipe = (out / "recipe.toml").read_text(encoding="utf-8")
            (out / "recipe.toml").write_text(recipe.replace(FIXTURES.as_posix(), "FIXTURES"), encoding="utf-8")


def train_at(commit: str, runs: dict[str, dict[str, object]]) -> None:
    with TemporaryDirectory() as source:
        archive = subprocess.run(["git", "archive", commit, "src"], check=True, capture_output=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source)
        environment = os.environ | {"PYTHONPATH": f"{source}/src", "PYTHONDONTWRITEBYTECODE": "1"}
        subprocess.run([sys.executable, "-c", TRAIN, json.dumps(runs)], check=True, env=environment, cwd=source)


if __name__ == "__main__":
    main()

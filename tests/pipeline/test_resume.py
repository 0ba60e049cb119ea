"""Runs that are killed, interrupted or short of disk, against one that ran straight through."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import drillyard
from drillyard.core.errors import InputError, RunError
from drillyard.pipeline import recorder
from drillyard.runs.checkpoints import Checkpoints
from drillyard.runs.folder import RunFolder
from drillyard.training.checkpoint import read_weights
from drillyard.training.grpo import Grpo
from drillyard.training.optimizer import Optimizer
from tests.cli.kit import drillyard as run_command
from tests.pipeline.kit import child
from tests.toys import Letters

RECIPE = {
    "env": "tests.toys:Letters",
    "warmup": {"steps": 3, "learning_rate": 0.01, "episodes_per_step": 2},
    "grpo": {"steps": 4, "tasks_per_step": 2, "group_size": 3, "max_turn_tokens": 6, "learning_rate": 0.01}
    | {"beta": 0.1, "lr_scheduler_type": "cosine", "max_redraws": 1, "task_sampling": "learnable"},
    "eval": {"episodes": 4, "every": 3},
    "checkpoint": {"every": 2, "keep": 1},
}


def outcome(path):
    """Everything that a run produced, but for timings and rounding in the sampler."""
    run = RunFolder(Path(path))
    loose = ("seconds", "sampling_seconds", "peak_gib", "entropy", "logprob_gap", "logprob_gap_max")
    loose += ("ratio_min", "ratio_mean", "ratio_max")

    def firm(row):
        return {k: firm(v) if isinstance(v, dict) else v for k, v in row.items() if k not in loose}

    rows = [firm(row) for row in (*run.metrics(), *run.interim(), *run.stages())]
    episodes = [list(run.episodes(stage["name"], split)) for stage in run.stages() for split in ("train", "eval")]
    return rows, episodes, {name: weight.tolist() for name, weight in read_weights(run.checkpoint()).items()}


@pytest.fixture(scope="module")
def recipe(tiny):
    return RECIPE | {"model": tiny()}


@pytest.fixture(scope="module")
def straight(recipe, tmp_path_factory):
    return drillyard.train(recipe, out=tmp_path_factory.mktemp("straight")).folder


def train_until_signal(recipe, out, number, function, count):
    """In a child process: send it the signal as `function` returns for the `count`-th time."""
    owners = {"": recorder} | {owner.__name__: owner for owner in (RunFolder, Checkpoints, Optimizer, Grpo)}
    owner, _, name = function.rpartition(".")
    real, seen = getattr(owners[owner], name), []

    def watched(*arguments, **keywords):
        seen.append(real(*arguments, **keywords))
        if len(seen) == count:
            os.kill(os.getpid(), number)
        return seen[-1]

    setattr(owners[owner], name, watched)
    try:
        drillyard.train(recipe, out=out)
    except KeyboardInterrupt:
        sys.exit(99)


def signalled(*arguments):
    (process := child(train_until_signal, *arguments)).start()
    process.join(200)
    return process.exitcode


@pytest.mark.parametrize(
    ("function", "count"),
    [
        ("RunFolder.create", 1),
        ("RunFolder.write_evaluation", 1),  # The baseline is played but not in the summary.
        ("RunFolder.log_step", 1),  # Before any checkpoint.
        ("RunFolder.log_step", 3),  # Past warm-up's first checkpoint.
        ("RunFolder.write_evaluation", 2),
        ("RunFolder.log_step", 4),  # In GRPO, with only warm-up's checkpoint.
        ("write_tensors", 3),  # A checkpoint is half written.
        ("Checkpoints.add", 3),  # Two steps of four.
        ("RunFolder.log_interim", 1),
        ("RunFolder.write_stages", 3),  # All but the report.
    ],
)
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_tasks_rewards_and_weights(recipe, straight, tmp_path, function, count):
    assert signalled(recipe, tmp_path, signal.SIGKILL, function, count) == -signal.SIGKILL
    drillyard.train(recipe, out=tmp_path)
    assert outcome(tmp_path) == outcome(straight)
    assert "grpo against warmup" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("function", "count"), [("Optimizer.update", 4), ("Grpo.gather", 2)])
@pytest.mark.slow
def test_ctrl_c_and_sigterm_save_first(recipe, straight, tmp_path, number, function, count):
    assert signalled(recipe, tmp_path, number, function, count) == 99
    assert RunFolder(tmp_path).checkpoint().name == "02-grpo-000001"
    drillyard.train(recipe, out=tmp_path)
    assert outcome(tmp_path) == outcome(straight)


def test_the_reference_is_the_warmed_model(straight):
    # The runs above hold that it still is after a resume: they reach the same KL and weights.
    first, *later = (row["kl"] for row in RunFolder(straight).metrics() if row["kind"] == "grpo")
    assert first == pytest.approx(0, abs=1e-9) and min(later) > 1e-4


def test_the_newest_and_the_best_checkpoints_stay(recipe, tmp_path):
    class Fickle(Letters):
        """Held-out reward is the opposite of what is trained."""

        def reset(self, task):
            self.sign = -1 if task.split == "eval" else 1
            return super().reset(task)

        def reward(self):
            return self.sign * super().reward()

    sampled = {"episodes": 24, "temperature": 1.0}
    drillyard.train(recipe, out=tmp_path, env=Fickle, grpo={"steps": 12, "beta": 0}, eval=sampled)
    run = RunFolder(tmp_path)
    best = max((row for row in run.interim() + run.stages()[1:]), key=lambda row: row["selection"])["checkpoint"]
    assert [path.name for path in run.checkpoints.all()] == [best, "02-grpo-000012"]
    assert run.checkpoint(best=True).name == best


def test_a_full_disk_leaves_the_last_checkpoint_whole(recipe, straight, tmp_path, monkeypatch):
    save, saves = torch.save, []

    def filling(value, path):
        saves.append(path)
        if len(saves) < 4:
            return save(value, path)
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(torch, "save", filling)
        drillyard.train(recipe, out=tmp_path)
    assert RunFolder(tmp_path).checkpoint().name == "02-grpo-000002"
    drillyard.train(recipe, out=tmp_path)
    assert outcome(tmp_path) == outcome(straight)


def test_a_second_process_is_refused(tiny, tmp_path):
    with RunFolder(tmp_path).locked():
        done = run_command("train", "ops", "--out", tmp_path, "--set", f"model={tiny()}")
    assert done.returncode == 2 and "Another process" in done.stderr


def test_the_copy_in_a_second_folder_can_be_resumed(recipe, straight, tmp_path):
    copied = recipe | {"checkpoint": RECIPE["checkpoint"] | {"copy_to": str(tmp_path / "drive")}}
    assert signalled(copied, tmp_path / "run", signal.SIGKILL, "RunFolder.log_step", 6) == -signal.SIGKILL
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(InputError, match="Resume it there"):
        drillyard.train(copied, out=tmp_path / "run")
    assert RunFolder(tmp_path / "drive").checkpoint().name == "02-grpo-000002"
    drillyard.train(copied, out=tmp_path / "drive")
    assert outcome(tmp_path / "drive") == outcome(straight)


def test_a_new_run_starts_from_an_earlier_ones_model_and_outlives_it(recipe, straight, tmp_path):
    earlier = shutil.copytree(straight, tmp_path / "earlier")
    run = drillyard.train(recipe, out=tmp_path / "next", model=str(earlier), warmup={"steps": 0}, lora={"rank": 2})
    assert run.summary["stages"][0]["reward"] == RunFolder(straight).stages()[-1]["reward"]
    with pytest.raises(InputError, match="4 bits would undo"):
        drillyard.train(recipe, out=tmp_path / "rounded", model=str(earlier), compute={"load_in_4bit": True})
    shutil.rmtree(earlier)
    found = drillyard.evaluate("tests.toys:Letters", run.folder, episodes=4)
    assert found["results"][0]["reward"] == run.summary["stages"][-1]["reward"]


@pytest.mark.slow
def test_any_text_works_in_any_locale(tiny, tmp_path):
    """Files default to ASCII, as in the C locale, and the terminal takes cp1252, as on Windows."""
    variables = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": "cp1252"}
    text = "café 日本 🟩"
    (tmp_path / "game.py").write_text(
        "from tests.toys import Letters\n"
        "class Game(Letters):\n"
        "    def reset(self, task):\n"
        "        if task.id == 'eval-0': raise ValueError(self.prompt)\n"
        "        return super().reset(task)\n"
    )
    lines = [f"model = '{tiny()}'", "env = 'game.py:Game'", f"env_args.prompt = '{text}'", "eval.episodes = 'all'"]
    lines += ["publish_env_args = ['prompt']", "grpo = {steps = 1, max_turn_tokens = 3}"]
    (tmp_path / "r.toml").write_text("\n".join(lines), encoding="utf-8")
    done = run_command("train", tmp_path / "r.toml", "--out", tmp_path / "run", **variables)
    assert done.returncode == 0 and r"\u65e5\u672c" in done.stdout
    run = RunFolder(tmp_path / "run")
    assert next(run.episodes("grpo", "train"))["opening"][0]["content"].startswith(text)
    assert all(text in path.read_text(encoding="utf-8") for path in (run.recipe_file, run.report_file))

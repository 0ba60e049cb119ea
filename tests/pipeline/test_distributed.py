"""Real processes on gloo, against one process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
import torch

import drillyard
from drillyard.core.errors import InputError, RunError
from drillyard.runs.folder import RunFolder
from drillyard.training.checkpoint import read_weights
from tests.cli.kit import ROOT, environment, free_port
from tests.pipeline.kit import child
from tests.toys import Letters

pytestmark = pytest.mark.slow

# At the default epsilon, AdamW turns the rounding in a gradient near 1e-8 into a step of up to the learning rate.
ADAMW = {"learning_rate": 1e-3, "adam_epsilon": 1e-5}
RECIPE = {
    "env": "tests.toys:Letters",
    "compute": {"device": "cpu", "token_budget": 64},
    "warmup": {"steps": 2, "episodes_per_step": 3} | ADAMW,
    "grpo": {"steps": 4, "tasks_per_step": 3, "group_size": 4, "max_turn_tokens": 6, "beta": 0.1} | ADAMW,
    "eval": {"episodes": 5},
    "checkpoint": {"every": 1},
}


class OftenFlat(Letters):
    def reward(self):
        return super().reward() if self.lively else 0.0

    def reset(self, task):
        self.lively = task.seed % 4 == 0
        return super().reset(task)


def be_rank(rank, size, port, recipe, out, dies_after):
    """In a child process. Each rank is given a folder of its own, as on machines that share no disk."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    if rank and dies_after:
        from drillyard.training.grpo import Grpo

        gather = Grpo.gather
        Grpo.gather = lambda self, step: os.kill(os.getpid(), 9) if step > dies_after else gather(self, step)
    try:
        drillyard.train(recipe, out=out.with_name("elsewhere") if rank else out)
    except (InputError, RunError) as error:
        sys.exit(2 if isinstance(error, InputError) else 3 if "Lost contact" in str(error) else 1)


def train_on(size, recipe, out, dies_after=None):
    """The exit code of each rank."""
    port = free_port()
    ranks = [child(be_rank, n, size, port, recipe, out, dies_after) for n in range(size)]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(200)
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def assert_same_run(found, wanted):
    found, wanted = RunFolder(Path(found)), RunFolder(Path(wanted))
    for stage in wanted.stages():
        for split in ("train", "eval"):
            assert list(found.episodes(stage["name"], split)) == list(wanted.episodes(stage["name"], split))
    for ours, theirs in zip(found.metrics(), wanted.metrics(), strict=True):
        for key in ("step", "loss", "grad_norm", "kl"):
            assert (ours.get(key) or 0) == pytest.approx(theirs.get(key) or 0, rel=1e-3, abs=1e-6)
    weights = read_weights(wanted.checkpoint())
    torch.testing.assert_close(read_weights(found.checkpoint()), weights, rtol=0, atol=1e-5)
    assert any(row["grad_norm"] > 0.01 for row in wanted.metrics() if row["kind"] == "grpo")


@pytest.fixture(scope="module")
def recipe(tiny):
    return RECIPE | {"model": tiny()}


@pytest.fixture(scope="module")
def alone(recipe, tmp_path_factory):
    return drillyard.train(recipe, out=tmp_path_factory.mktemp("alone")).folder


def test_two_processes_give_the_same_episodes_and_weights_as_one(recipe, alone, tmp_path):
    assert train_on(2, recipe, tmp_path / "run") == [0, 0]
    assert_same_run(tmp_path / "run", alone)
    assert not (tmp_path / "elsewhere").exists()


def test_a_killed_rank_ends_the_run_which_resumes_on_another_number(recipe, alone, tmp_path):
    assert train_on(2, recipe, tmp_path / "run", dies_after=2) == [3, -signal.SIGKILL]
    assert RunFolder(tmp_path / "run").checkpoint().name == "02-grpo-000002"
    assert train_on(3, recipe, tmp_path / "run") == [0, 0, 0]
    assert_same_run(tmp_path / "run", alone)


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_rank_with_nothing_to_play_or_learn_hangs_no_other(recipe, tmp_path, fsdp):
    sparse = recipe | {"env": "tests.pipeline.test_distributed:OftenFlat", "eval": {"episodes": 1}}
    sparse |= {
        "grpo": RECIPE["grpo"] | {"beta": 0.0, "steps": 12},
        "compute": RECIPE["compute"] | {"fsdp": fsdp},
    }
    wanted = drillyard.train(sparse, out=tmp_path / "alone").folder
    assert {2 / 3, 1.0} <= {row.get("flat_groups") for row in RunFolder(wanted).metrics()}
    assert train_on(2, sparse, tmp_path / "run") == [0, 0]
    assert_same_run(tmp_path / "run", wanted)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_fsdp_trains_all_weights_as_one_process_does_and_resumes_with_or_without(recipe, tmp_path, path):
    compute = RECIPE["compute"] | {"fsdp": True, "path": path, "gradient_checkpointing": path == "auto"}
    sliced = recipe | {"lora": {"rank": 0}, "compute": compute}
    wanted = drillyard.train(sliced, out=tmp_path / "alone").folder
    assert train_on(2, sliced, tmp_path / "run", dies_after=1) == [3, -signal.SIGKILL]
    assert train_on(2, sliced, tmp_path / "run", dies_after=3) == [3, -signal.SIGKILL]
    drillyard.train(sliced, out=tmp_path / "run")
    assert_same_run(tmp_path / "run", wanted)


@pytest.mark.parametrize("fsdp", [False, True])
def test_two_processes_distil_as_one_does(recipe, tiny, tmp_path, fsdp):
    distill = {"steps": 2, "teacher": tiny("gemma2"), "tasks_per_step": 1 if fsdp else 3, "group_size": 2} | ADAMW
    changed = {"distill": distill, "grpo": RECIPE["grpo"] | {"steps": 1}, "compute": RECIPE["compute"] | {"fsdp": fsdp}}
    wanted = drillyard.train(recipe | changed, out=tmp_path / "alone").folder
    assert train_on(2, recipe | changed, tmp_path / "run") == [0, 0]
    assert_same_run(tmp_path / "run", wanted)


def test_loss_scaling_works_on_a_rank_that_never_had_a_sample(recipe, tmp_path):
    half = {
        "compute": {"device": "cpu", "dtype": "float16"},
        "grpo": RECIPE["grpo"] | {"steps": 1, "tasks_per_step": 1},
    }
    assert train_on(2, recipe | half, tmp_path / "run") == [0, 0]


def test_the_main_process_refuses_for_all(recipe, alone):
    assert train_on(2, recipe | {"seed": 1}, alone) == [2, 2]


def launch(launcher, recipe, folder, out):
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe), encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        *launcher.split(),
        "-m",
        "drillyard",
        "train",
        folder / "recipe.toml",
        "--out",
        out,
    ]
    return subprocess.Popen(command, cwd=ROOT, env=environment(), stdout=subprocess.PIPE, text=True)


def test_torchrun_as_two_nodes_on_loopback(recipe, alone, tmp_path):
    launcher = f"torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --node-rank"
    nodes = [launch(f"{launcher} {node}", recipe, tmp_path, tmp_path / f"node-{node}") for node in range(2)]
    said = [node.communicate(timeout=300)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    assert "grpo against warmup" in said[0] and not said[1]
    assert_same_run(tmp_path / "node-0", alone)


def test_accelerate_launch(recipe, alone, tmp_path):
    launcher = f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {free_port()}"
    process = launch(launcher, recipe, tmp_path, tmp_path / "run")
    assert process.communicate(timeout=300)[0].count("grpo against warmup") == 1 and process.returncode == 0
    assert_same_run(tmp_path / "run", alone)

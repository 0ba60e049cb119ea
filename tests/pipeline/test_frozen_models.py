"""Teachers, judges, simulated users and reward models obey `compute`, and are freed once the run is done with them."""

import asyncio
import gc
import weakref

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import drillyard
from drillyard.core.errors import InputError
from drillyard.engine.model import load
from drillyard.interop.judges import SimulatedUser
from tests.toys import Guess

ONE_STEP = {"steps": 1, "tasks_per_step": 1, "group_size": 2}
RECIPE = {
    "grpo": ONE_STEP | {"max_turn_tokens": 48, "max_turns": 1, "grammar": True},
    "eval": {"episodes": 2},
    "check": False,
}


class Lenient(Guess):
    def reward(self):
        self.solved = True
        return super().reward()


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    """Gives the type of each Qwen3 that a run in bf16 loaded, and how many were alive after each stage and the run."""
    loaded, pretrained = [], load._pretrained

    def watched(*arguments, **options):
        module = pretrained(*arguments, **options)
        if module.config.model_type == "qwen3":
            loaded.append((module.dtype, weakref.ref(module)))
        return module

    def train(**keys):
        alive, recipe = {}, RECIPE | {"model": tiny(), "compute": {"dtype": "bfloat16", "device": "cpu"}}

        def count(event):
            if event["event"] == "stage":
                alive[event["name"]] = sum(module() is not None for _, module in loaded)

        loaded.clear()
        drillyard.train(recipe, out=tmp_path / "run", callbacks=[count], **keys)
        count({"event": "stage", "name": "run"})
        return [dtype for dtype, _ in loaded], alive

    monkeypatch.setattr(load, "_pretrained", watched)
    gc.disable()  # A collection by chance would hide that the run makes none.
    yield train
    gc.enable()


@pytest.mark.parametrize("is_run", [False, True])
@pytest.mark.parametrize("stage", ["warmup", "distill"])
def test_a_teacher_is_held_only_during_its_stage(train, tiny, tmp_path, stage, is_run):
    teacher = tiny("qwen3")
    if is_run:
        teacher = drillyard.train(RECIPE, model=teacher, env=Lenient, warmup={"steps": 0}, out=tmp_path / "t").folder
    own = ONE_STEP if stage == "distill" else {"steps": 1, "episodes_per_step": 2}
    types, alive = train(env=Lenient, **{"warmup": {"steps": 0}, stage: own | {"teacher": str(teacher)}})
    assert types == [torch.bfloat16] and alive == {"baseline": 0, stage: 0, "grpo": 0, "run": 0}


def test_a_teacher_that_does_not_exist_is_refused_before_the_run_begins(train, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        train(env=Lenient, warmup={"steps": 1, "teacher": str(tmp_path / "absent")})
    assert not (tmp_path / "run/recipe.toml").exists()


def test_a_judge_and_a_user_share_a_model_until_the_run_ends(train, tiny, monkeypatch):
    monkeypatch.setattr(SimulatedUser, "_next", lambda *_: asyncio.sleep(0, "Hi"))  # A random model never stops.
    judge, user = {"rubric": "Be good."}, {"instructions": "Chat."}
    model = {"model": tiny("qwen3")}
    types, alive = train(env=Lenient, warmup={"steps": 0}, judges=[judge | model], user=user | model)
    assert types == [torch.bfloat16] and alive == {"baseline": 1, "grpo": 1, "run": 0}


def test_a_reward_model_is_loaded_once_and_freed_with_the_run(train, tiny, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(tiny("qwen3"), num_labels=1).save_pretrained(tmp_path / "critic")
    AutoTokenizer.from_pretrained(tiny("qwen3")).save_pretrained(tmp_path / "critic")
    rows = [{"prompt": f"Say {number}"} for number in range(12)]
    types, alive = train(
        train_dataset=rows, grpo={"grammar": False, "max_turn_tokens": 4}, reward_funcs=[str(tmp_path / "critic")]
    )
    assert types == [torch.bfloat16] and alive == {"baseline": 1, "grpo": 1, "run": 0}

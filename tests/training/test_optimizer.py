import pytest
import torch

from drillyard.core.errors import RunError
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.samplers.local import LocalSampler
from drillyard.report.diagnosis import step_warnings
from drillyard.training.optimizer import Optimizer
from drillyard.training.settings import WarmupSettings
from tests.engine.model.test_passes import random_tree
from tests.engine.samplers.test_local import converse, samples_of
from tests.tiny import flat, load, relative

SAMPLES = random_tree(0, count=20)


def change_from_one_update(model, loss=lambda logprobs: -logprobs.mean()):
    before = flat(model.snapshot().values())
    metrics = Optimizer(model, WarmupSettings(steps=1, learning_rate=0.01)).update(
        1, SAMPLES, lambda _, scores: {"only": loss(scores.logprobs)}
    )
    return flat(model.snapshot().values()) - before, metrics


def allow_only(monkeypatch, nodes):
    """Make any pass of more nodes than this run out of memory, as the allocator reports it."""
    inputs = LanguageModel.inputs

    def limited(model, tree, new):
        if len(tree) > nodes:
            torch.empty(1 << 60, dtype=torch.uint8)
        return inputs(model, tree, new)

    monkeypatch.setattr(LanguageModel, "inputs", limited)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_nan_gradient_leaves_the_weights_alone_and_is_reported(tiny, dtype):
    change, metrics = change_from_one_update(load(tiny(), dtype=dtype), lambda logprobs: (0 * logprobs).sqrt().sum())
    assert not change.any()
    assert "not finite" in step_warnings(metrics | {"kind": "grpo", "step": 1})["gradient"]


def test_loss_scaling_saves_small_gradients_and_retries_large_ones(tiny):
    for size in (1e-7, 1e3):
        full, half = (
            change_from_one_update(load(tiny(), dtype=dtype), lambda logprobs: -size * logprobs.mean())[1]  # noqa: B023
            for dtype in ("float32", "float16")
        )
        assert half["grad_norm"] == pytest.approx(full["grad_norm"], rel=0.02)


def test_out_of_memory_halves_the_budget_and_gives_the_same_update(tiny, monkeypatch):
    wanted, _ = change_from_one_update(load(tiny()))
    model = load(tiny(), token_budget=1024)
    allow_only(monkeypatch, 130)
    found, metrics = change_from_one_update(model)
    assert metrics["token_budget"] == 128 and relative(found, wanted) < 1e-3


def test_out_of_memory_while_sampling_gives_the_same_episodes(tiny, monkeypatch):
    model = load(tiny())
    wanted, inputs, calls = converse(LocalSampler(model), range(6)), LanguageModel.inputs, []

    def fails_twice(*args):
        calls.append(1)
        if len(calls) in (5, 12):
            raise torch.OutOfMemoryError
        return inputs(*args)

    monkeypatch.setattr(LanguageModel, "inputs", fails_twice)
    assert samples_of(converse(LocalSampler(model), range(6))) == samples_of(wanted)


def test_when_one_episode_does_not_fit_the_error_names_the_settings(tiny, monkeypatch):
    model = load(tiny())
    allow_only(monkeypatch, 5)
    with pytest.raises(RunError, match="max_episode_tokens"):
        change_from_one_update(model)

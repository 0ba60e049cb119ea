"""The check at load, with a fault planted in a backward pass."""

import pytest
import torch

from drillyard.engine.model import load as loading
from drillyard.engine.model import passes
from drillyard.engine.model.attention import BlockPass
from drillyard.engine.model.backends import fused, trials
from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from tests.tiny import load


def with_scaled_gradient(function, factor):
    def scaled(*arguments):
        if (value := function(*arguments)).requires_grad:
            value.register_hook(lambda gradient: factor * gradient)
        return value

    return scaled


def with_twice_the_gradient(function):
    return with_scaled_gradient(function, 2)


def test_a_wrong_fused_backward_pass_turns_off_only_itself(tiny, monkeypatch):
    monkeypatch.setattr(fused, "fused_hidden", with_twice_the_gradient(fused.fused_hidden))
    with pytest.warns(UserWarning, match="the fused backward pass differs"):
        model = load(tiny())
    assert "fused layers in sampling only" in model.backend.describe(model)


def test_a_wrong_backward_pass_on_the_tree_means_the_plain_path(tiny, monkeypatch):
    monkeypatch.setattr(BlockPass, "attend", with_twice_the_gradient(BlockPass.attend))
    assert "backward pass differs" in load(tiny()).backend.reason


PRECISIONS = [(dtype, rank) for dtype in ("float32", "bfloat16", "float16") for rank in (4, 0)]


@pytest.mark.parametrize(("dtype", "rank"), PRECISIONS)
def test_a_gradient_that_is_a_fifth_short_fails_in_every_precision(tiny, monkeypatch, dtype, rank):
    assert load(tiny(), rank, dtype=dtype).backend.name != "plain"
    monkeypatch.setattr(TreeBackend, "compute", with_scaled_gradient(TreeBackend.compute, 0.8))
    assert "the tree's backward pass differs" in load(tiny(), rank, dtype=dtype).backend.reason


def test_a_halved_gradient_fails_however_much_the_model_rounds(tiny, monkeypatch):
    monkeypatch.setattr(trials, "rounding_error", lambda *_: 1.0)
    monkeypatch.setattr(TreeBackend, "compute", with_scaled_gradient(TreeBackend.compute, 0.5))
    assert "0.5 times the plain one" in load(tiny(), dtype="bfloat16").backend.reason


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_log_probs_that_are_a_tenth_of_a_nat_off_fail_in_16_bits(tiny, monkeypatch, dtype):
    monkeypatch.setattr(TreeBackend, "head_kernel", lambda _, model: lambda *given: model.head.logprobs(*given) - 0.1)
    assert "the tree pass differs" in load(tiny(), dtype=dtype).backend.reason


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float16"), ("qwen3", "bfloat16"), ("gemma2", "bfloat16")])
def test_the_estimate_of_rounding_is_close_to_the_true_gap_from_fp32(tiny, family, dtype):
    rounded, exact = load(tiny(family), 0, dtype=dtype), load(tiny(family), 0)
    samples = trials.small_tree(exact, 5)
    found = passes.plain_logprobs(rounded, samples, 1.0)
    true = (found - passes.plain_logprobs(exact, samples, 1.0)).abs().mean()
    estimate = trials.rounding_error(rounded, lambda: passes.plain_logprobs(rounded, samples, 1.0), found)
    assert true / 2.5 < estimate < 2.5 * true


def test_the_check_leaves_a_new_adapter_as_it_was(tiny):
    model = loading.load_model(tiny(), lora=LoraSettings(), compute=ComputeSettings(device="cpu"))
    assert all(w.grad is None and bool(w.any()) == ("lora_A" in name) for name, w in model.trainable().items())


@pytest.mark.parametrize("fault", [None, "differs", "raises"])
def test_auto_takes_mps_only_if_the_check_passes_there(tiny, monkeypatch, recwarn, fault):
    tried, real, attend = [], loading._load, BlockPass.attend

    def on_the_cpu(name, device, **options):
        tried.append(device.type)
        wrong = fault if device.type == "mps" else None
        if wrong == "raises":
            raise NotImplementedError("aten::rare")
        monkeypatch.setattr(BlockPass, "attend", with_twice_the_gradient(attend) if wrong else attend)
        return real(name, torch.device("cpu"), **options)

    monkeypatch.setattr(loading, "_device", lambda *_, **__: torch.device("mps"))
    monkeypatch.setattr(loading, "_load", on_the_cpu)
    assert loading.load_model(tiny(), lora=LoraSettings(), compute=ComputeSettings()).backend.name != "plain"
    assert tried == ["mps", "cpu"][: 1 + bool(fault)] and any("on MPS" in str(w.message) for w in recwarn) == bool(
        fault
    )

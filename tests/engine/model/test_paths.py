"""The check at load, with a fault planted in a backward pass."""

import pytest
import torch

from drillyard.engine.model import load as loading
from drillyard.engine.model import passes
from drillyard.engine.model.attention import BlockPass
from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from tests.tiny import load


def with_twice_the_gradient(function):
    return lambda *arguments: 2 * (value := function(*arguments)) - value.detach()


def test_a_wrong_fused_backward_pass_turns_off_only_itself(tiny, monkeypatch):
    monkeypatch.setattr(passes, "fused_hidden", with_twice_the_gradient(passes.fused_hidden))
    with pytest.warns(UserWarning, match="the fused backward pass differs"):
        model = load(tiny())
    assert model.fused and not model.trains_fused() and model.plain_reason is None


def test_a_wrong_backward_pass_on_the_tree_means_the_plain_path(tiny, monkeypatch):
    monkeypatch.setattr(BlockPass, "attend", with_twice_the_gradient(BlockPass.attend))
    assert "backward pass differs" in load(tiny()).plain_reason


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
    assert loading.load_model(tiny(), lora=LoraSettings(), compute=ComputeSettings()).plain_reason is None
    assert tried == ["mps", "cpu"][: 1 + bool(fault)] and any("on MPS" in str(w.message) for w in recwarn) == bool(
        fault
    )

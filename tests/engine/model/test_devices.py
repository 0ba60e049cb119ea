"""Choosing a device, emptying its cache, and what loading says. MPS is played by stand-ins."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config

from drillyard.core.errors import InputError
from drillyard.engine.model import load as loading
from drillyard.engine.model.memory import choose_budget
from drillyard.engine.model.settings import ComputeSettings
from tests.tiny import load, save_tiny


@pytest.fixture
def refusing(monkeypatch):
    """Every device but the CPU refuses memory."""
    zeros = torch.zeros

    def only_on_the_cpu(*size, device="cpu", **options):
        if str(device) != "cpu":
            raise RuntimeError("backend out of memory")
        return zeros(*size, **options)

    monkeypatch.setattr(torch, "zeros", only_on_the_cpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


def test_auto_takes_the_cpu_when_mps_refuses_memory_and_never_advises_auto(refusing, monkeypatch):
    with pytest.warns(UserWarning, match="on the CPU, because MPS fails.*out of memory"):
        assert loading._device("auto", alone=True).type == "cpu"
    with pytest.raises(InputError, match='"auto" picks'):
        loading._device("mps", alone=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match=r'out of memory.*compute\.device = "cpu"'):
        loading._device("auto", alone=True)


def test_the_cache_of_mps_is_emptied_before_a_retry_and_after_a_step(tiny, monkeypatch):
    model, events = load(tiny()), []
    model.device = torch.device("mps")
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: events.append("emptied"))

    def work():
        events.append("tried")
        if len(events) == 1:
            raise RuntimeError("MPS backend out of memory")

    model.within_memory(work)
    model.stepped()
    assert events == ["tried", "emptied", "tried", "emptied"]


def test_weights_that_a_checkpoint_lacks_are_named(tmp_path):
    folder = save_tiny(tmp_path, "llama")
    weights = load_file(file := f"{folder}/model.safetensors")
    save_file({name: weight.clone() for name, weight in weights.items() if name != "model.norm.weight"}, file)
    with pytest.warns(UserWarning, match=r"lacks 1 weights, such as model\.norm\.weight"):
        load(folder)


@pytest.mark.parametrize(("instructions", "advice"), [(["avx2"], "Install gcc"), ([], "They need Linux or macOS")])
def test_a_load_without_the_c_kernels_says_so_in_one_line(tiny, tmp_path, monkeypatch, recwarn, instructions, advice):
    monkeypatch.setattr("drillyard.engine.kernels.cpu.usable_instructions", lambda: instructions)
    monkeypatch.setattr("drillyard.engine.kernels.cpu.library_path", lambda name: tmp_path / name)
    load(tiny())
    (said,) = [str(warning.message) for warning in recwarn if "C kernels" in str(warning.message)]
    assert advice in said and "\n" not in said


@pytest.mark.parametrize(("free_gib", "checkpointing"), [(75, False), (11, True)])
def test_qwen3_at_1_7b_recomputes_activations_on_a_t4_and_not_on_an_h100(monkeypatch, free_gib, checkpointing):
    monkeypatch.setattr("drillyard.engine.model.memory.free_bytes", lambda _: free_gib << 30)
    config = Qwen3Config(num_hidden_layers=28, hidden_size=2048, intermediate_size=6144)
    budget = choose_budget(config, torch.device("cuda"), torch.bfloat16, ComputeSettings())
    assert budget.checkpointing == checkpointing and budget.tokens >= 4096

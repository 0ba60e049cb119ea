from pathlib import Path
from shutil import copytree
from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen3Config

from drillyard.core.errors import InputError
from drillyard.engine.samplers.vllm.share import choose_share
from drillyard.pipeline.load import stored_recipe
from drillyard.runs.folder import RunFolder

GIB, PARAMETERS = 2**30, 1_720_000_000
WEIGHTS, EPISODE = 2 * PARAMETERS / GIB, 2048 * 114_688 / GIB


@pytest.fixture
def given(monkeypatch):
    """The GiB that vLLM gets for Qwen3-1.7B, of a card that already holds the trainer's copy."""

    def given(card, *, sleeps, trained=0):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int((card - WEIGHTS) * GIB), card * GIB))
        model = SimpleNamespace(
            device=torch.device("cuda"),
            dtype=torch.float16,
            config=Qwen3Config(num_hidden_layers=28, num_key_value_heads=8, head_dim=128),
            module=SimpleNamespace(num_parameters=lambda: PARAMETERS),
            trainable=lambda: {"": torch.empty(trained, device="meta")},
        )
        return card * choose_share(model, 2048, sleeps=sleeps)

    return given


def test_on_a_t4_it_has_room_for_a_batch_and_no_more_than_is_free(given):
    assert WEIGHTS + 24 * EPISODE < given(15, sleeps=True) < 15 - WEIGHTS - 1


def test_it_takes_no_more_of_a_large_card_than_it_can_use(given):
    assert given(80, sleeps=True) == pytest.approx(given(140, sleeps=True))


def test_if_it_cannot_sleep_it_leaves_the_update_its_half(given):
    assert WEIGHTS + 8 * EPISODE < given(24, sleeps=False) < (24 - WEIGHTS) / 2
    assert given(12, sleeps=False) > WEIGHTS + EPISODE  # With less it would not start.


def test_it_leaves_room_for_the_optimizer(given):
    assert given(32, sleeps=True, trained=PARAMETERS) < 32 - WEIGHTS - 8 * PARAMETERS / GIB


def test_a_card_that_is_too_small_is_refused(given):
    with pytest.raises(InputError, match=r"needs about 4\.9 GiB.*has 4\.3 to spare"):
        given(8, sleeps=True)


def test_a_stored_recipe_keeps_its_share(tmp_path):
    stored = copytree(Path(__file__).parents[2] / "runs/older/67e1e46-grammar", tmp_path / "run")
    assert stored_recipe(RunFolder(stored)).vllm.gpu_memory_utilization == 0.3

"""A checkpoint in bf16 is held once, and gives what its fp32 copy gives."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from drillyard.engine.kernels.library import usable_instructions
from drillyard.engine.model.embeddings import repair_untrained
from drillyard.engine.model.passes import joined_logprobs, plain_logprobs
from drillyard.engine.model.save import save_model
from tests.engine.model.test_passes import loss_and_gradient, random_tree
from tests.tiny import load, relative, save_tiny

pytestmark = [
    pytest.mark.skipif(not usable_instructions(), reason="no C kernels are built for this system"),
    pytest.mark.filterwarnings("error:This model"),
]


def in_bf16(folder, family="llama"):
    module = AutoModelForCausalLM.from_pretrained(save_tiny(folder, family))
    for weight in module.parameters():
        weight.data = (weight + 0.3 * torch.randn(weight.shape) * (weight.ndim == 1)).bfloat16()
    module.get_input_embeddings().weight.data[7] = 0
    module.save_pretrained(folder)
    return str(folder)


def matrix_types(model):
    return {weight.dtype for weight in model.module.parameters() if weight.ndim > 1 and not weight.requires_grad}


@pytest.mark.parametrize("targets", [None, ["v_proj", "lm_head"]])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_both_passes_equal_those_of_the_model_in_fp32(tmp_path, family, targets):
    folder, samples = in_bf16(tmp_path, family), random_tree(0)
    model, twin = (load(folder, target_modules=targets, path=path) for path in ("auto", "plain"))
    assert (matrix_types(model), matrix_types(twin)) == ({torch.bfloat16}, {torch.float32})
    assert model.backend.name == "fused" and {weight.dtype for weight in model.trainable().values()} == {torch.float32}
    wanted = loss_and_gradient(twin, plain_logprobs, samples, 1.0)
    for way in (joined_logprobs, plain_logprobs):
        found = loss_and_gradient(model, way, samples, 1.0)
        assert (found[0] - wanted[0]).abs().max() < 1e-4 and relative(found[2], wanted[2]) < 1e-4


@pytest.mark.parametrize("repaired", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_merged_model_is_saved_in_fp32_with_nothing_rounded(tmp_path, family, repaired):
    folder, saved = in_bf16(tmp_path / "base", family), []
    for path in ("auto", "plain"):
        model = load(folder, path=path)
        assert not repaired or repair_untrained(model, {7}, {}) == ["7"]
        save_model(model, tmp_path / path, merge=True, dtype=None, stop_ids={1}, embeddings=repaired)
        saved.append({file.name: file.read_bytes() for file in (tmp_path / path).iterdir()})
    assert saved[0] == saved[1]


def test_files_in_fp32_are_not_rounded_though_their_config_says_bf16(tmp_path):
    config = Path(save_tiny(tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    assert matrix_types(load(str(tmp_path))) == {torch.float32}


def test_weights_that_train_are_in_fp32(tmp_path):
    assert {weight.dtype for weight in load(in_bf16(tmp_path), rank=0).module.parameters()} == {torch.float32}

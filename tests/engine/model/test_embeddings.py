import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from drillyard.core.errors import InputError
from drillyard.engine.agent import Agent
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from tests.tiny import save_tiny


def damaged(folder, how):
    """A tiny model whose ChatML tokens are zero, or copies of each other."""
    save_tiny(folder)
    module = AutoModelForCausalLM.from_pretrained(folder)
    ids = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    table = module.get_input_embeddings().weight if how == "zero" else module.get_output_embeddings().weight
    with torch.no_grad():
        table[ids] = 1e-20 if how == "zero" else table[ids[0]].clone()
    module.save_pretrained(folder)
    return str(folder), ids


def agent_for(folder):
    return Agent.load(resolve(load_recipe({"model": folder, "env": "ops"})).agent)


@pytest.mark.parametrize("how", ["zero", "copies"])
def test_untrained_template_tokens_get_rows_of_their_own(tmp_path, how):
    folder, ids = damaged(tmp_path, how)
    first, second = agent_for(folder), agent_for(folder)
    assert sorted(first.repaired) == ["<|im_end|>", "<|im_start|>"]
    assert any("<|im_end|>" in note and "Warm up" in note for note in first.notes())
    stored, repaired = AutoModelForCausalLM.from_pretrained(folder), first.model.module
    layer = "get_input_embeddings" if how == "zero" else "get_output_embeddings"
    old, new, again = (getattr(module, layer)().weight for module in (stored, repaired, second.model.module))
    assert (old != new).any(-1).nonzero().flatten().tolist() == sorted(ids) and torch.equal(new, again)
    assert (new[ids[0]] - new[ids[1]]).norm() > 0.5 * old.norm(dim=-1).median()


def test_a_sound_model_is_left_alone(tiny):
    assert agent_for(tiny()).repaired == []


def test_a_template_token_with_no_embedding_is_explained(tmp_path):
    with pytest.raises(InputError, match="only 258 embeddings"):
        agent_for(save_tiny(tmp_path, vocab_size=258))

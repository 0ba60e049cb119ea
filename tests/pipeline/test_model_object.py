"""A model that is loaded in NF4 with LoRA trains as QLoRA."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import drillyard
from drillyard.core.errors import InputError
from drillyard.pipeline.load import stored_recipe
from drillyard.pipeline.stored_model import trained_agent
from drillyard.runs.folder import RunFolder
from tests.tiny import relative, save_tiny

GRPO = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "max_turn_tokens": 2, "learning_rate": 1e-9}
RUN = {"env": "tests.toys:Letters", "warmup": {"steps": 0}, "grpo": GRPO, "eval": {"episodes": 0}, "check": False}


@pytest.mark.parametrize("trained", [False, True])
def test_the_run_has_its_settings_and_starts_from_its_outputs(tmp_path, trained):
    base = save_tiny(tmp_path / "base", hidden_size=64, intermediate_size=128)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    lora = LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "v_proj"], init_lora_weights=not trained)
    loaded = get_peft_model(AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, device_map="cpu"), lora)
    run = RunFolder(drillyard.train(model=loaded, out=tmp_path / "run", **RUN).folder)
    recipe = stored_recipe(run)
    assert recipe.compute.load_in_4bit
    assert (recipe.lora.rank, recipe.lora.alpha, recipe.lora.target_modules) == (4, 6, ("q_proj", "v_proj"))
    tokens = torch.tensor([[5, 6, 7, 8]])
    assert relative(trained_agent(run).model.module(tokens).logits, loaded.train()(tokens).logits) < 0.02
    if trained:
        with pytest.raises(InputError, match="its own rank"):
            drillyard.train(model=loaded, out=tmp_path / "other", lora={"rank": 8}, **RUN)

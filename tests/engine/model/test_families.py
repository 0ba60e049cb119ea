"""Current models load, and what trains and is exported is the model's own."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import drillyard
from drillyard.core.errors import InputError
from drillyard.engine.model.attention import BlockPass
from drillyard.engine.model.backends.choose import _has_tensor_cores
from drillyard.engine.model.backends.plain import PlainBackend
from drillyard.engine.model.load import _dtype, load_model, load_tokenizer
from drillyard.engine.model.passes import passes, plain_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.save import save_model
from drillyard.engine.model.settings import ComputeSettings
from drillyard.engine.samplers.vllm.weights import base_weights
from scripts import try_families
from tests.tiny import FAMILIES, load, save_tiny

SHAPE = FAMILIES["llama"] | {"head_dim": 8}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
OTHERS = {
    "qwen3_moe": SHAPE | EXPERTS | {"num_experts": 4},
    "gpt_oss": SHAPE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": SHAPE | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 300},
    "gemma3": {"text_config": SHAPE, "vision_config": VISION},
    "mistral3": {"text_config": SHAPE, "vision_config": VISION},
}
SAMPLES = [Sample(tokens=tuple(range(5, 5 + n)), targets=tuple(range(2, n))) for n in (6, 24)]
GRPO = {"steps": 1, "tasks_per_step": 1, "group_size": 4, "max_turn_tokens": 4}


def saved(folder, family):
    tokenizer, shape = load_tokenizer(save_tiny(folder)), OTHERS[family]
    size = {"vocab_size": len(tokenizer)}
    nested = "text_config" in shape
    config = AutoConfig.for_model(family, **shape | ({"text_config": shape["text_config"] | size} if nested else size))
    (AutoModelForImageTextToText if nested else AutoModelForCausalLM).from_config(config).save_pretrained(folder)
    return str(folder)


def logprobs(model):
    with torch.no_grad():
        return plain_logprobs(model, SAMPLES, 1.0)


def exported(model, folder):
    save_model(model, folder, merge=True, dtype=None, stop_ids={1}, embeddings=False)
    return load_model(str(folder), lora=None, compute=ComputeSettings(device="cpu"))


@pytest.mark.parametrize("family", OTHERS)
def test_a_family_trains_its_decoders_linear_layers_and_merges(tmp_path, family):
    folder = saved(tmp_path / "model", family)
    drillyard.train(
        model=folder,
        env="tests.toys:Letters",
        warmup={"steps": 0},
        grpo=GRPO,
        eval={"episodes": 0},
        check=False,
        out=tmp_path / "run",
    )
    model = load(folder)
    assert not any(
        word in name for name in model.trainable() for word in ("vision", "experts", "router", ".gate.", "projector")
    )
    assert torch.allclose(logprobs(model), logprobs(exported(model, tmp_path / "out")), atol=1e-4)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_of_two_tied_ends_merges_into_that_one(tiny, tmp_path, target):
    model = load(tiny("qwen3"), target_modules=["q_proj", target])
    assert torch.allclose(logprobs(model), logprobs(exported(model, tmp_path)), atol=1e-4)


def test_attention_sinks_take_the_plain_path_in_any_precision(tmp_path):
    assert "s_aux" in load(saved(tmp_path, "gpt_oss"), dtype="bfloat16").backend.reason


def test_an_episodes_logprobs_do_not_depend_on_a_longer_neighbour(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 1e4}
    folder = save_tiny(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=16)
    model = load_model(folder, lora=None, compute=ComputeSettings(device="cpu"), longest=32)
    together = {index: scores.logprobs for part in passes(model, SAMPLES) for index, scores in part.items()}
    assert torch.allclose(together[0], plain_logprobs(model, SAMPLES[:1], 1.0))
    model.backend = PlainBackend()
    assert not torch.allclose(together[0], logprobs(model)[:4], atol=1e-3)
    assert load_model(folder, lora=None, compute=ComputeSettings(device="cpu"), longest=16).backend.name != "plain"


@pytest.mark.parametrize("family", ["lfm2", "gemma2"])
def test_the_plain_path_computes_logits_in_chunks(tiny, family):
    model, rows = load(tiny(family), path="plain", head_chunk=4), []
    with model.head.linear.register_forward_hook(lambda *io: rows.append(io[2][..., 0].numel())):
        chunked = logprobs(model)
    model.backend = PlainBackend()
    assert max(rows) == 4 and torch.allclose(chunked, logprobs(model), atol=1e-5)


def test_a_run_starts_from_an_adapter_folder_or_a_loaded_model(tiny, tmp_path):
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    tokens = torch.tensor([SAMPLES[0].tokens])
    wanted = adapted(tokens).logits
    for name, model in {"folder": tmp_path / "adapter", "object": adapted}.items():
        drillyard.train(
            model=model,
            env="tests.toys:Letters",
            warmup={"steps": 0},
            grpo=GRPO,
            eval={"episodes": 0},
            check=False,
            out=tmp_path / name,
        )
        assert torch.allclose(
            AutoModelForCausalLM.from_pretrained(tmp_path / name / "start")(tokens).logits, wanted, atol=1e-4
        )
    assert torch.equal(adapted(tokens).logits, wanted)
    played = load_model(str(tmp_path / "adapter"), lora=None, compute=ComputeSettings(device="cpu"))
    assert torch.allclose(played.module(tokens).logits, wanted, atol=1e-4)


def test_a_model_that_cannot_write_text_is_said_to_be_one(tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="a t5 model is not a causal language model"):
        load(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "path"), [("phimoe", "token tree"), ("diffllama", "plain path"), ("mamba", "plain path")]
)
def test_sampler_and_trainer_agree_on_unusual_layers(tmp_path, family, path):
    try_families.save_tiny(family, tmp_path)
    assert try_families.outcome(str(tmp_path)) == path


def test_an_encoder_is_refused(tmp_path):
    try_families.save_tiny("roberta", tmp_path)
    with pytest.raises(InputError, match="reads later tokens"):
        load(str(tmp_path))


def test_vllm_is_sent_the_checkpoints_names(tmp_path):
    with safe_open(Path(saved(tmp_path, "gemma3"), "model.safetensors"), "pt") as file:
        assert set(file.keys()) <= dict(base_weights(load(str(tmp_path)))).keys()


def test_four_bits_say_that_they_cannot_hold_experts(tmp_path):
    with pytest.warns(UserWarning, match="saves little here"):
        load(saved(tmp_path, "qwen3_moe"), load_in_4bit=True)


def test_a_t4_gets_no_flex_attention_and_gemma_gets_float32_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    kinds = [
        _dtype("auto", torch.device("cuda"), AutoConfig.for_model(name)) for name in ("llama", "gemma2", "gemma3_text")
    ]
    assert kinds == [torch.float16, torch.float32, torch.float32] and not _has_tensor_cores(torch.device("cuda"))


def test_in_bf16_a_right_attention_is_used_and_a_slightly_wrong_one_is_not(tiny, monkeypatch):
    assert load(tiny(), dtype="bfloat16").backend.name != "plain"
    attend = BlockPass.attend
    monkeypatch.setattr(BlockPass, "attend", lambda *arguments: 1.1 * attend(*arguments))
    assert "differs" in load(tiny(), dtype="bfloat16").backend.reason

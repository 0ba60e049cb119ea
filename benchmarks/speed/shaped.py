"""A model of Qwen3-0.6B's shape with random weights, for benchmarks and tests that need no file and no download."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from drillyard.envs.ops.env import Ops
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy

_SHAPE = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151936}
_SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
_START, _END = "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def save_shaped(folder: Path, config_file: Path | None = None, **changes: Any) -> str:
    """Another model's `config_file` gives its shape instead."""
    tokenizer = _tokenizer()
    changes |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.from_pretrained(config_file) if config_file else Qwen3Config(**_SHAPE)
    config.update(changes)
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _tokenizer() -> PreTrainedTokenizerFast:
    """It learns the words of `ops`, so that an episode has about as many tokens as under a real one."""
    plays = [(task, task.seed) for task in Ops().tasks("train")[:32]]
    episodes = Rollout(make_env=Ops, policy=ScriptedPolicy("novice")).episodes(plays)
    texts, learner = [json.dumps([each.tools, each.messages()]) for each in episodes], ByteLevelBPETokenizer()
    learner.train_from_iterator(texts, vocab_size=2000, special_tokens=[_START, _END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=learner, eos_token=_END, chat_template=_CHATML)

"""A model of Qwen3's shape with random weights, for benchmarks and tests that may download nothing."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

QWEN3 = Path(__file__).parents[3] / "shared" / "data" / "qwen3-0.6b"


def save_shaped(folder: Path, config_file: Path, **changes: Any) -> str:
    """The tokenizer lies beside `config_file`."""
    if not config_file.is_file():
        raise SystemExit(f"{config_file} is missing. Give Qwen3's config.json, with its tokenizer's files beside it.")
    config = AutoConfig.from_pretrained(config_file)
    config.update(changes)
    config.layer_types = config.layer_types[: config.num_hidden_layers]
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(config_file.parent).save_pretrained(folder)
    return str(folder)

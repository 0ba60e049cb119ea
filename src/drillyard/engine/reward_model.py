"""A model that scores a conversation, as a reward function of TRL's signature."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from drillyard.core.errors import InputError, describe


@cache
def reward_model(name: str) -> Callable[..., list[float]]:
    """Each episode has a pass of its own, so that no padding token is needed and no neighbour changes its score."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.num_labels != 1 or not any("SequenceClassification" in kind for kind in config.architectures or ()):
            raise ValueError("it must be a sequence classifier with one output")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
        model = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(
            device
        )
    except Exception as error:
        raise InputError(
            f"reward_funcs: {name!r} is not a function (file.py:name), nor a reward model. {describe(error):.200}"
        ) from error

    @torch.inference_mode()
    def score(prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        texts = (prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
        written = (t if isinstance(t, str) else tokenizer.apply_chat_template(t, tokenize=False) for t in texts)
        inputs = (tokenizer(text, add_special_tokens=False, return_tensors="pt").to(device) for text in written)
        return [model(**each).logits[0, 0].item() for each in inputs]

    score.__name__ = Path(name).name
    return score

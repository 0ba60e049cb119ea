"""A model that scores a conversation, as a reward function of TRL's signature."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from transformers import AutoConfig, AutoTokenizer

from drillyard.core.errors import InputError, describe
from drillyard.engine.model.load import load_classifier
from drillyard.engine.model.settings import ComputeSettings

# A run's environments share one copy, which is freed with the last of them.
_loaded: WeakValueDictionary[object, Callable[..., list[float]]] = WeakValueDictionary()


def reward_model(name: str, compute: ComputeSettings | None = None) -> Callable[..., list[float]]:
    """Each episode has a pass of its own, so that no padding token is needed and no neighbour changes its score."""
    if loaded := _loaded.get((name, compute)):
        return loaded
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.num_labels != 1 or not any("SequenceClassification" in kind for kind in config.architectures or ()):
            raise ValueError("it must be a sequence classifier with one output")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = load_classifier(name, config, compute or ComputeSettings())
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"reward_funcs: {name!r} is not a function (file.py:name), nor a reward model. {describe(error):.200}"
        ) from error

    @torch.inference_mode()
    def score(prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        texts = (prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
        written = (t if isinstance(t, str) else tokenizer.apply_chat_template(t, tokenize=False) for t in texts)
        inputs = (tokenizer(text, add_special_tokens=False, return_tensors="pt").to(model.device) for text in written)
        return [model(**each).logits[0, 0].item() for each in inputs]

    score.__name__ = Path(name).name
    _loaded[name, compute] = score
    return score

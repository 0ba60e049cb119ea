"""Writing a model as stock transformers and peft read it."""

from collections.abc import Set
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig

from drillyard.engine.model.adapters import merged
from drillyard.engine.model.frozen_weights import dequantize, unpack
from drillyard.engine.model.language_model import LanguageModel


def save_model(
    model: LanguageModel, folder: Path, *, merge: bool, dtype: str | None, stop_ids: Set[int], embeddings: bool
) -> None:
    """A PEFT adapter, with the `embeddings` too if they were changed; or whole weights, which uses the model up."""
    generation = GenerationConfig(eos_token_id=sorted(stop_ids), pad_token_id=min(stop_ids), do_sample=True, top_k=0)
    model.backend.drop_copies()
    unpack(model.module)
    try:
        if model.adapter is not None and not merge:
            model.adapter.save_pretrained(folder, save_embedding_layers=embeddings)
            generation.save_pretrained(folder)
            return
        module = model.module
        own = torch.promote_types(model.dtype, module.get_input_embeddings().weight.dtype)
        wanted = getattr(torch, dtype) if dtype else own
        dequantize(module)  # The adapter was trained against the 4-bit values, so those are what it joins.
        module.to("cpu", torch.float32)
        if model.adapter is not None:
            module = merged(model.adapter)
        module.generation_config = generation
        module.to(wanted).save_pretrained(folder)
    except SafetensorError as error:  # How it reports a full disk.
        raise OSError(str(error)) from error

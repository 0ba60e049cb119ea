"""The trainer's weights in the forms that vLLM loads.

The frozen weights under an adapter come from the trainer too, once, and not from the checkpoint: the trainer's may
have repaired embeddings, or be the values that 4-bit rounding left.
"""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from drillyard.core.errors import InputError
from drillyard.engine.model.frozen_weights import packed_weights
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.samplers.vllm.backend import LARGEST_RANK

SHARD_BYTES = 2**31


def lora_rank(model: LanguageModel) -> int:
    """0 if all weights train."""
    return model.adapter.active_peft_config.r if model.adapter is not None else 0


def check_sendable(model: LanguageModel) -> None:
    if model.sharded:
        raise InputError(
            'vLLM needs the whole model in each process, and compute.fsdp splits it. Set vllm.mode to "off".'
        )
    if lora_rank(model) > LARGEST_RANK:
        raise InputError(f"vLLM takes a lora.rank of at most {LARGEST_RANK}.")
    ends = model.module.get_input_embeddings(), model.module.get_output_embeddings()
    if any(hasattr(layer, "base_layer") for layer in ends):
        raise InputError(
            "vLLM would ignore an adapter on the embeddings or the head: leave them out of lora.target_modules."
        )


def base_weights(model: LanguageModel) -> Iterator[tuple[str, Tensor]]:
    """All but the adapter, under a checkpoint's names and in the type that the trainer computes in. One at a time.

    A tied head is given under its own name too. Where vLLM packs the head for its kernels, it would keep the old one.
    """
    stored, packed = model.module.state_dict(keep_vars=True).keys(), packed_weights(model.module)
    for name, weight in (*model.module.named_parameters(remove_duplicate=False), *model.module.named_buffers()):
        if ".lora_" in name or name not in stored:
            continue
        values = weight.detach().flatten(0, -2) if weight in packed else weight.detach()
        if (state := getattr(weight, "quant_state", None)) is not None:
            from bitsandbytes.functional import dequantize_4bit

            values = dequantize_4bit(weight.data, state)
        held = {name.replace(".base_layer.", "."): values.to(model.dtype) if values.is_floating_point() else values}
        yield from revert_weight_conversion(model.module, held).items()


def write_config(model: LanguageModel, folder: Path) -> None:
    """The shape of the model that `base_weights` fills."""
    config = deepcopy(model.module.config)
    config.architectures, config.dtype = [type(model.module).__name__], model.dtype
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    config.save_pretrained(folder)


def write_base(model: LanguageModel, folder: Path) -> None:
    """In shards, so that at most one of them is held in memory."""
    write_config(model, folder)
    shard: dict[str, Tensor] = {}
    size = 0
    for number, (name, weight) in enumerate(base_weights(model)):
        if size >= SHARD_BYTES:
            _save(shard, folder / f"model-{number:05}.safetensors")
            shard, size = {}, 0
        shard[name] = weight.to("cpu", copy=True).contiguous()
        size += weight.nbytes
    _save(shard, folder / "model-last.safetensors")


def write_adapter(model: LanguageModel, folder: Path) -> None:
    """As an adapter, not merged: in bf16 a small update would be rounded away in the sum."""
    model.adapter.active_peft_config.save_pretrained(folder)
    layers = {name.replace(".default.", "."): weight for name, weight in model.snapshot().items()}
    _save({f"base_model.model.{name}": weight for name, weight in layers.items()}, folder / "adapter_model.safetensors")


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file)
    except SafetensorError as error:  # How it reports a full disk.
        raise OSError(str(error)) from error

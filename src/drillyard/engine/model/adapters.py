"""LoRA adapters: a new one to train, a saved one to start from, and a copy in 16 bits to sample with."""

import re
import warnings
from copy import copy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from drillyard.core.errors import InputError, describe
from drillyard.engine.model.settings import LoraSettings

_EXPERTS = re.compile(r"\.(experts|router|gate)(\.|$)")


def add_adapter(module: Any, lora: LoraSettings, seed: int) -> Any:
    named = list(lora.target_modules or ())
    targets = "all-linear" if named == ["all-linear"] else named or _decoder_linears(module)
    config = LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha or 2 * lora.rank, target_modules=targets, task_type="CAUSAL_LM"
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*fan_in_fan_out.*")  # peft corrects it by itself.
        warnings.filterwarnings("ignore", message=".*tie_word_embeddings.*")  # `merged` unties them.
        torch.manual_seed(seed)
        try:
            return get_peft_model(module, config)  # It changes `module` in place.
        except ValueError as error:
            raise InputError(f"lora.target_modules: {describe(error):.200}") from error


def base_of(name: str) -> str | None:
    """The model that `name` adapts, if it is a PEFT adapter."""
    folder = Path(name)
    if folder.is_dir() and ((folder / "config.json").exists() or not (folder / "adapter_config.json").exists()):
        return None
    try:
        return PeftConfig.from_pretrained(name).base_model_name_or_path
    except (OSError, ValueError, TypeError, HFValidationError):
        return None


def with_saved_adapter(module: Any, name: str) -> Any:
    return merged(PeftModel.from_pretrained(module, name, torch_device="cpu"))


@torch.no_grad()
def merged(adapter: Any) -> Any:
    """The model with its adapter added in. Weights that were 4-bit must have been dequantized."""
    module = adapter.get_base_model()
    ends = module.get_input_embeddings(), module.get_output_embeddings()
    if ends[0].weight is ends[1].weight and any(isinstance(layer, LoraLayer) for layer in ends):
        head = ends[1].get_base_layer() if isinstance(ends[1], LoraLayer) else ends[1]
        head.weight = nn.Parameter(head.weight.clone())
        module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
        module.all_tied_weights_keys = {}
    for layer in adapter.modules():
        # peft's own merge would look for the 4-bit weights, and round the sum to 4 bits again.
        if isinstance(layer, LoraLayer) and "4bit" in type(layer).__name__:
            layer.get_base_layer().weight += layer.get_delta_weight("default")
            layer.merged_adapters.append("default")
    with warnings.catch_warnings(action="ignore"):
        return adapter.merge_and_unload()


class CastAdapter:
    """`decoder` shares all of a model's decoder but the adapter, of which it holds a copy in the compute type.

    Autocast would cast the adapter, and peft each input, at every pass. The results are the same bits.
    """

    def __init__(self, decoder: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self.decoder = self._copied(decoder)

    @torch.no_grad()
    def refresh(self) -> None:
        """Take the adapter's values as they are now. No tensor moves."""
        for cast, weight in self._pairs:
            cast.copy_(weight)

    def _copied(self, module: Any, in_adapter: bool = False) -> Any:
        """A shallow copy, or the module itself if it has nothing to cast."""
        adapted = isinstance(module, LoraLayer) and isinstance(module.get_base_layer(), nn.Linear | Conv1D)
        children = {
            name: child and self._copied(child, in_adapter or (adapted and name in ("lora_A", "lora_B")))
            for name, child in module._modules.items()
        }
        casts = in_adapter and isinstance(module, nn.Linear) and module.weight.dtype != self._dtype
        if not casts and children == module._modules:
            return module
        twin = copy(module)
        twin._modules, twin._parameters, twin.training = children, dict(module._parameters), False
        if casts:
            twin.weight = nn.Parameter(module.weight.detach().to(self._dtype), requires_grad=False)
            self._pairs.append((twin.weight, module.weight))
        return twin


def _decoder_linears(module: Any) -> str:
    """A pattern of their names, or peft's word for all where that is the same."""
    inside, head = set(module.get_decoder().modules()), module.get_output_embeddings()
    linear = {name: part for name, part in module.named_modules() if isinstance(part, nn.Linear | Conv1D)}
    wanted = [
        name for name, part in linear.items() if part in inside and part is not head and not _EXPERTS.search(name)
    ]
    # Mamba's kernels read this layer's weight directly, and would pass an adapter by.
    wanted = [name for name in wanted if not name.endswith(("mixer.out_proj", "mamba.out_proj"))]
    whole = len(wanted) == len(linear) - 1 and not any(map(_EXPERTS.search, dict(module.named_parameters())))
    if whole or not wanted:
        return "all-linear"
    return "|".join(sorted({re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name)) for name in wanted}))

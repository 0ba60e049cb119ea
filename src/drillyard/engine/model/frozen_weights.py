"""On a CPU a frozen matrix is held once, as the checkpoint or NF4 has it. The C kernels widen it as they read it."""

from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from drillyard.engine.kernels.cpu import built_library, checked_kernels
from drillyard.engine.kernels.products import NF4_BLOCK, Nf4
from drillyard.engine.model.memory import forget_pages
from drillyard.engine.model.packed_layers import PackedEmbedding, PackedLinear, stored


def kernels_widen() -> bool:
    """Torch would widen a whole matrix for each product, which is slower than holding it in fp32."""
    return "products" in checked_kernels(built_library()).native


def saved_in_bf16(name: str) -> bool:
    """Of a model that is on this machine. Its config may say so when its files do not."""
    types = set()
    for file in Path(str(cached_file(name, "config.json"))).parent.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            types |= {tensors.get_slice(key).get_dtype() for key in tensors.offset_keys()}
    return types == {"BF16"}


def pack(module: Any, *, four_bit: bool = False) -> None:
    """Rearrange the decoder's and the head's frozen matrices for the C kernels. All other weights become fp32.

    With `four_bit` the layers' matrices are rounded to NF4, one at a time, so that the model is never whole in memory.
    """
    products, embeddings = checked_kernels(built_library()).products, module.get_input_embeddings()
    inside = {*module.get_decoder().modules(), *module.get_output_embeddings().modules()}
    matrices, layers = set(), set(module.get_decoder().layers.modules()) if four_bit else ()
    for name, part in list(module.named_modules()):
        if part in inside and type(part) in (nn.Linear, nn.Embedding) and not part.weight.requires_grad:
            is_linear = isinstance(part, nn.Linear)
            module.set_submodule(name, PackedLinear(part, products) if is_linear else PackedEmbedding(part))
            matrices.add(part.weight)
            if four_bit and part in layers and part.weight.shape[1] % 2 == 0:  # A row is whole bytes.
                _round_to_nf4(part.weight)
    if module.config.sub_configs:  # A model that sees may cast its pixels to the type of its embeddings.
        embeddings.weight.data = embeddings.weight.data.float()
    for tensor in chain(module.parameters(), module.buffers()):
        if tensor in matrices:
            tensor.data = products.pack(tensor.data) if tensor.is_floating_point() else tensor.data
        elif tensor.is_floating_point():
            tensor.data = tensor.data.float()
    for config in (module.config, *(getattr(module.config, key) for key in module.config.sub_configs)):
        config.dtype = torch.float32


def _round_to_nf4(weight: Any) -> None:
    """To the values, and in the form, that transformers gets from bitsandbytes."""
    from bitsandbytes.functional import quantize_4bit

    whole = weight.data
    weight.data, weight.quant_state = quantize_4bit(whole.float(), quant_type="nf4", compress_statistics=True)
    forget_pages(whole)


def dequantize(module: Any) -> None:
    """Every 4-bit matrix becomes its values in fp32."""
    if getattr(module, "is_quantized", False):
        module.dequantize()
    for weight in packed_weights(module):
        if isinstance(matrix := stored(weight), Nf4):
            weight.data = matrix.float()
            del vars(weight)["quant_state"]


def packed_weights(module: Any) -> set[Tensor]:
    """`weight.flatten(0, -2)` is each one's matrix."""
    return {part.weight for part in module.modules() if isinstance(part, PackedLinear | PackedEmbedding)}


def unpack(module: Any) -> None:
    """Give its matrices their usual shape. It still computes the same, but more slowly."""
    for weight in packed_weights(module):
        weight.data = weight.data.flatten(0, -2)


def set_row(matrix: Tensor, number: int, row: Tensor) -> None:
    """Of a matrix that may be packed. It takes the row's type."""
    values = matrix.data.flatten(0, -2).to(row.dtype)
    values[number] = row
    matrix.data = values if matrix.ndim == 2 else checked_kernels(built_library()).products.pack(values)


def kernels_read(module: Any) -> bool:
    """Whether every matrix is in a form that `stored` takes."""
    if not getattr(module, "is_quantized", False):
        return True
    states = [getattr(weight, "quant_state", None) for weight in module.get_decoder().layers.parameters()]
    forms = {(state.dtype, state.blocksize, state.shape[1] % 2) for state in states if state}
    return forms == {(torch.float32, NF4_BLOCK, 0)} and kernels_widen()

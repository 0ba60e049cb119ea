"""FSDP: each process holds a slice of every decoder layer. Embeddings, the head and any adapter stay whole in each."""

from typing import Any

import torch
from torch import Tensor

from drillyard.core.errors import InputError
from drillyard.engine.cluster import Cluster


def shard(module: Any, device: torch.device, cluster: Cluster, *, all_weights: bool) -> None:
    """`module` is on the CPU. Its layers move to `device` one at a time, as they are sliced."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    decoder = module.get_decoder()
    layers = [layer for layer in decoder.modules() if type(layer).__name__ in (module._no_split_modules or ())]
    if not layers:
        raise InputError("compute.fsdp: this model does not say which of its layers can be sharded.")
    sliced = {weight for layer in layers for weight in layer.parameters() if all_weights or not weight.requires_grad}
    whole = set(module.parameters()) - sliced
    for tensor in (*whole, *module.buffers()):
        tensor.data = tensor.data.to(device)
    mesh = init_device_mesh(device.type, (cluster.size,))
    for part in (*layers, decoder):
        fully_shard(part, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
        part.set_gradient_divide_factor(1.0)  # A step's loss is a sum over the processes, not a mean.
        part.set_force_sum_reduction_for_comms(True)


def is_sliced(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def joined(tensor: Any) -> Tensor:
    """The whole of a tensor. If it is sliced, every process must ask at once."""
    return tensor.full_tensor() if is_sliced(tensor) else tensor


def sliced_like(whole: Tensor, weight: Any) -> Tensor:
    if not is_sliced(weight):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None)

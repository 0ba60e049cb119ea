"""Sizes chosen from free memory and the model's shape, so that users do no batch arithmetic."""

import ctypes
import gc
import mmap
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from drillyard.engine.model.settings import ComputeSettings

# What sampling may keep for the update on a CPU. Each GiB more would save it about two seconds on two cores.
_KEPT_BYTES = 800 << 20


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The tokens of a pass, a chunk of logits and the KV cache, and the activations kept. None changes a result."""

    tokens: int
    head_chunk: int
    cache_tokens: int
    kept_bytes: int
    checkpointing: bool

    def halved(self) -> "Budget | None":
        """The next to try after running out of memory. Passes hold whole episodes, so halving soon stops helping."""
        if self.tokens <= 64 and self.checkpointing:
            return None
        return replace(
            self,
            tokens=max(self.tokens // 2, 1),
            head_chunk=max(self.head_chunk // 2, min(self.head_chunk, 16)),
            cache_tokens=max(self.cache_tokens // 2, 512),
            kept_bytes=0,
            checkpointing=self.checkpointing or self.tokens <= 2048,
        )


def is_out_of_memory(error: Exception) -> bool:
    """CUDA has an exception for it. The CPU and MPS allocators raise RuntimeError."""
    said = any(phrase in str(error) for phrase in ("can't allocate memory", "out of memory", "not enough memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (isinstance(error, RuntimeError) and said)


def choose_budget(config: Any, device: torch.device, dtype: torch.dtype, settings: ComputeSettings) -> Budget:
    free = free_bytes(device)
    layers, width = _size(config, "num_hidden_layers") or 32, _size(config, "hidden_size") or 4096
    # Activations that one token leaves in one layer. Norms and adapters keep theirs in fp32.
    layer_bytes = 4 * (14 * width + 4 * (_size(config, "intermediate_size") or 4 * width))
    # A pass of `ample` tokens is nearly as fast as any, so no memory is spent on a larger one.
    ample, most_logits = (2048, 1 << 23) if device.type == "cpu" else (16384, 1 << 28)
    room = free // 2
    checkpointing = settings.gradient_checkpointing
    if checkpointing is None:
        # It costs a second forward pass, so it is only for where a pass could not hold a few ordinary episodes.
        checkpointing = room < layers * layer_bytes * (1024 if device.type == "cpu" else 4096)
    checkpoint_bytes = (16 if device.type == "cpu" else 4) * width
    token_bytes = 2 * layer_bytes + layers * checkpoint_bytes if checkpointing else layers * layer_bytes
    return Budget(
        tokens=settings.token_budget or min(ample, _round_down(room // token_bytes, least=128)),
        head_chunk=settings.head_chunk or _round_down(min(most_logits, free // 128) // config.vocab_size, least=64),
        cache_tokens=_round_down(min(16 * ample, free // 4 // cache_bytes(config, dtype)), least=512),
        kept_bytes=min(settings.token_budget * layers * layer_bytes if settings.token_budget else _KEPT_BYTES, room),
        checkpointing=checkpointing,
    )


def cache_bytes(config: Any, dtype: torch.dtype) -> int:
    """Of one token in the KV cache."""
    heads = _size(config, "num_attention_heads") or 1
    head_width = _size(config, "head_dim") or (_size(config, "hidden_size") or 4096) // heads
    kv_width = (_size(config, "num_key_value_heads") or heads) * head_width
    return 2 * (_size(config, "num_hidden_layers") or 32) * kv_width * dtype.itemsize


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    try:  # In a container, the machine's figure is not ours to spend.
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    except (OSError, ValueError):
        return free


def empty_cache(device: torch.device) -> None:
    """Give back what torch's allocator holds and no tensor uses."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


def free_unused(device: torch.device) -> None:
    """A model refers to itself, so it outlives its last use until the garbage is collected."""
    gc.collect()
    empty_cache(device)


def return_freed_pages() -> None:
    """glibc keeps what a thread has freed for that thread, so the sampler's memory would be of no use to the update."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def forget_pages(tensor: torch.Tensor) -> None:
    """Of a tensor that will not be read again. A checkpoint's pages would stay for as long as any of it is mapped."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _size(config: Any, key: str) -> int:
    """The largest, where layers differ. 0 if the config does not say."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = [getattr(layer, key, None) for layer in layers]
    return max(
        (n for value in values for n in (value if isinstance(value, list) else [value]) if isinstance(n, int)),
        default=0,
    )


def _round_down(number: int, *, least: int) -> int:
    """To a power of two, so that small changes in free memory do not change how a step is split."""
    return 1 << (max(number, least).bit_length() - 1)

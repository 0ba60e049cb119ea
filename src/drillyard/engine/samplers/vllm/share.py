"""The share of a GPU's memory that a colocated vLLM gets, from the model and the card."""

import torch

from drillyard.core.errors import InputError
from drillyard.engine.model.language_model import LanguageModel
from drillyard.engine.model.memory import cache_bytes, free_bytes

_GIB = 2**30
# For vLLM's activations, logits and CUDA graphs.
_WORKING_BYTES = 3 * _GIB // 2
# A KV cache for more episodes of the greatest length would seldom fill.
_AMPLE_EPISODES = 128
_CPU_SHARE = 0.3


def choose_share(model: LanguageModel, limit: int, *, sleeps: bool) -> float:
    """`limit` is the longest episode. Call it with the trainer's weights loaded."""
    if model.device.type != "cuda":
        return _CPU_SHARE
    free, total = free_bytes(model.device), torch.cuda.mem_get_info(model.device)[1]
    free -= 2 * sum(weight.nbytes for weight in model.trainable().values())  # AdamW's moments, which are yet to come.
    fixed = model.module.num_parameters() * model.dtype.itemsize + _WORKING_BYTES  # Its copy is never in 4 bits.
    episode = limit * cache_bytes(model.config, model.dtype)
    least, most = fixed + episode, 0.9 * free
    if least > most:
        raise InputError(
            f"vLLM needs about {least / _GIB:.1f} GiB for its copy of the weights and one episode, and the GPU has "
            f'{max(most, 0) / _GIB:.1f} to spare. Set vllm.mode to "off", lower grpo.max_episode_tokens, or set '
            "vllm.gpu_memory_utilization to try a share of your own."
        )
    room = most if sleeps else 0.4 * free  # The update's budget counts on half of what is free.
    return max(least, min(room, fixed + _AMPLE_EPISODES * episode)) / total

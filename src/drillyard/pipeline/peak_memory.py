"""The most memory that a run has held."""

import sys

import torch


def peak_gib(device: torch.device) -> float:
    """Since the process began: of the GPU's memory on CUDA, and otherwise of the machine's."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    if sys.platform == "win32":
        import psutil  # It comes with accelerate.

        return psutil.Process().memory_info().peak_wset / 2**30
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)

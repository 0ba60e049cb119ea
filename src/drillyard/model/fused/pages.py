"""Large tensors that are cheap to touch for the first time."""

import numpy as np
import torch
from torch import Tensor


def empty(*shape: int) -> Tensor:
    """fp32 on the CPU. NumPy asks Linux for huge pages, which torch does not, so there are far fewer page faults."""
    return torch.from_numpy(np.empty(shape, dtype=np.float32))

"""The tensor files of a checkpoint. Neither holds code: one is safetensors, the other is read as weights only."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from drillyard.core.errors import InputError, describe

_WEIGHTS = "weights.safetensors"
_STAGE = "stage.pt"


def write_tensors(folder: Path, weights: dict[str, Tensor], stage_state: Mapping[str, Any]) -> None:
    try:
        save_file(weights, folder / _WEIGHTS)
        torch.save(stage_state, folder / _STAGE)
    except (SafetensorError, RuntimeError) as error:  # How both report a full disk.
        raise OSError(describe(error)) from error


def read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return load_file(folder / _WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise _damaged(folder, error) from error


def read_stage_state(folder: Path) -> dict[str, Any]:
    try:
        return torch.load(folder / _STAGE, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise _damaged(folder, error) from error


def _damaged(folder: Path, error: Exception) -> InputError:
    return InputError(
        f"Checkpoint {folder} cannot be read ({describe(error):.120}). Move it away to use the one before."
    )

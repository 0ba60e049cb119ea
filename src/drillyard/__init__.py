"""Train language models to act in multi-turn, tool-calling environments. `__all__` is the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from drillyard.core.episode import Task
from drillyard.envs.base import Env
from drillyard.envs.tools import tool

if TYPE_CHECKING:
    from drillyard.interop.to_trl import to_trl
    from drillyard.pipeline.evaluate import evaluate
    from drillyard.pipeline.train import train

__all__ = ["Env", "Task", "evaluate", "to_trl", "tool", "train"]

# Loaded on first use, so that a file which only defines an environment imports quickly.
_LAZY = {
    "evaluate": "drillyard.pipeline.evaluate",
    "to_trl": "drillyard.interop.to_trl",
    "train": "drillyard.pipeline.train",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'drillyard' has no attribute {name!r}")

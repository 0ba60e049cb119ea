"""Train language models to act in multi-turn, tool-calling environments. `__all__` is the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from drillyard.envs.base import Env
from drillyard.envs.tools import tool
from drillyard.episode import Task

if TYPE_CHECKING:
    from drillyard.compare import evaluate
    from drillyard.pipeline import train
    from drillyard.trl_bridge import to_trl

__all__ = ["Env", "Task", "evaluate", "to_trl", "tool", "train"]

# Loaded on first use, so that a file which only defines an environment imports quickly.
_LAZY = {"evaluate": "drillyard.compare", "to_trl": "drillyard.trl_bridge", "train": "drillyard.pipeline"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'drillyard' has no attribute {name!r}")

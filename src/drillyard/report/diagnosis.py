"""What a step's metrics say is going wrong, in words, with what to do."""

from collections.abc import Mapping
from typing import Any


def step_warnings(metrics: Mapping[str, Any]) -> dict[str, str]:
    """By topic."""
    warnings = {}
    if metrics.get("errors"):
        warnings["errors"] = f"{metrics['errors']} episodes were excluded, not scored: {metrics['commonest_error']}"
    if (metrics.get("out_of_tokens") or 0) >= 0.5:
        warnings["cut"] = (
            f"{metrics['out_of_tokens']:.0%} of episodes were cut off. "
            "Raise grpo.max_turn_tokens or grpo.max_episode_tokens, or warm up so that the model ends its turns."
        )
    if metrics["kind"] == "warmup" and metrics["too_long"]:
        warnings["too_long"] = (
            f"{metrics['too_long']} demonstrations were skipped: their prompts fill grpo.max_episode_tokens."
        )
    if metrics.get("skipped_update"):
        warnings["gradient"] = (
            f"The gradient of step {metrics['step']} was not finite, so the weights were left alone. "
            "If that goes on, lower the learning rate or use a wider compute.dtype."
        )
    return warnings

"""Prompts, results and completions in the forms that code written for TRL expects."""

import json
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

from drillyard.core.episode import Reply, Turn, text_of
from drillyard.core.errors import RunError
from drillyard.envs.content import as_text, has_media, is_content


def reply_text(reply: Reply) -> str:
    """For a player that gives its calls apart from its text, such as an endpoint."""
    calls = (json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) for call in reply.calls)
    return reply.text + "".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def extended(prompt: Any, observation: Any) -> Any:
    """The prompt with what `reset` returned at the end of its last message."""
    if observation is None:
        return prompt
    if not (isinstance(observation, str) or has_media(observation) or _is_text_parts(observation)):
        raise RunError(f"reset must return text or None, not {observation!r:.60}")
    if isinstance(prompt, str):
        return prompt + result_text(observation)
    return [*prompt[:-1], prompt[-1] | {"content": text_of(prompt[-1]) + result_text(observation)}]


def _is_text_parts(value: Any) -> bool:
    return bool(
        isinstance(value, list)
        and value
        and all(isinstance(p, dict) and "text" in p and p.get("type") == "text" for p in value)
    )


def result_text(result: Any) -> str:
    """Python's own values as TRL shows them, and objects as JSON."""
    if _is_text_parts(result):
        return text_of({"content": result})
    return (
        as_text(result) if is_content(result) or is_dataclass(result) or hasattr(result, "model_dump") else str(result)
    )


def completion_ids(turns: Sequence[Turn]) -> list[int]:
    """Everything after the prompt, tool results included."""
    tokens = [token for turn in turns for token in (*turn.context_tokens, *turn.sampled_tokens)]
    return tokens[len(turns[0].context_tokens) :] if turns else []

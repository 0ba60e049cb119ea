"""What an agent is made from, and how it plays. None of this loads torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.samplers.vllm.settings import VllmSettings


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """`max_episode_tokens` counts the prompt, the replies and the results."""

    sampling: Sampling
    max_turn_tokens: int
    max_episode_tokens: int
    grammar: bool


@dataclass(frozen=True, kw_only=True)
class AgentSpec:
    """`folder` holds the weights, where `name` does not. With no `lora`, nothing trains. `chat` is for `ChatFormat`."""

    name: str
    held_out: Decoding
    training: Sequence[Decoding] = ()
    folder: Path | None = None
    seed: int = 0
    lora: LoraSettings | None = None
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    vllm: VllmSettings = field(default_factory=VllmSettings)
    chat: Mapping[str, Any] = field(default_factory=dict)
    wants_grammar: bool = False

    @property
    def longest(self) -> int:
        return max(each.max_episode_tokens for each in (self.held_out, *self.training))

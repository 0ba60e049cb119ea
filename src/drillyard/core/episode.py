"""The records that every layer shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from drillyard.core.tokenset import TokenSet

Split = Literal["train", "eval"]

# A chat message as transformers spells it: `role` and `content`, which is text or a list of typed parts.
# A tool's result has role `tool` and the tool's `name`; an assistant's message may have `tool_calls`.
Message = dict[str, Any]

# A tool as transformers spells it: {"type": "function", "function": {"name", "description", "parameters"}}.
ToolSchema = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Task:
    """One problem. The same task and the same actions give the same episode, anywhere.

    `id` is unique among an environment's tasks. `data` holds plain JSON values. Tasks that come from one source, such
    as one function or one conversation, name it as their `cluster`: an interval does not count them as independent.
    """

    id: str
    seed: int = 0
    split: Split = "train"
    difficulty: str = ""
    cluster: str = ""
    data: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def value_of(self, key: str) -> Any:
        """Under `key` in its data, or None. Its `difficulty` counts as data."""
        return self.data.get(key, self.difficulty or None if key == "difficulty" else None)


@dataclass(frozen=True, kw_only=True)
class MixedTask(Task):
    """In a run of several environments: the task that the one named `env` knows as `own`."""

    env: str
    own: Task


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call as the player wrote it, not yet checked against the tool. With `error` set, it could not be read."""

    name: str = ""
    arguments: Any = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a player said in one turn: its calls, the text around them, and its reasoning apart."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""

    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        return message


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One reply and the environment's answer. Only a local model's turn has tokens.

    An episode's tokens are each turn's `context_tokens` then `sampled_tokens`, joined. They are only ever appended.
    `raw` is the sampled text before parsing; `cut` says that a token limit ended it. `exact` is the sampler's word that
    it ran the trainer's own model. `allowed` and `grammar` are the sampler's too. `reward` is the part of the
    episode's reward that the environment granted in this turn. If its results `restart` the conversation, they are
    all of the new one, and the next turn's tokens begin a new branch.
    """

    reply: Reply
    raw: str = ""
    cut: bool = False
    context_tokens: tuple[int, ...] = ()
    sampled_tokens: tuple[int, ...] = ()
    sampler_logprobs: tuple[float, ...] = ()
    policy_version: int = 0
    exact: bool = True
    allowed: "tuple[TokenSet | None, ...]" = ()
    grammar: "tuple[TokenSet, ...]" = ()
    reward: float = 0.0
    results: tuple[Message, ...] = ()
    well_formed: bool = True
    restart: bool = False


class Outcome(StrEnum):
    FINISHED = "finished"
    OUT_OF_TURNS = "out_of_turns"
    OUT_OF_TOKENS = "out_of_tokens"
    ENV_ERROR = "env_error"
    PROMPT_TOO_LONG = "prompt_too_long"


class Stop(Exception):
    """Raised by a player that cannot take another turn."""

    def __init__(self, outcome: Outcome, why: str = "") -> None:
        super().__init__(why)
        self.outcome = outcome


@dataclass(frozen=True, kw_only=True)
class Score:
    """An environment's verdict. `reward` is finite; it is the sum of `parts` where there are any.

    Without `judged`, the environment never said whether the task was solved. `logged` is what reward functions
    asked to have recorded.
    """

    reward: float
    parts: Mapping[str, float] = field(default_factory=dict)
    solved: bool = False
    judged: bool = field(default=True, compare=False)
    logged: Mapping[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One play of a task. With no `score` it is excluded from learning and statistics, and `error` says why."""

    task: Task
    outcome: Outcome
    opening: tuple[Message, ...] = ()
    tools: tuple[ToolSchema, ...] = ()
    turns: tuple[Turn, ...] = ()
    score: Score | None = None
    error: str | None = None

    @property
    def env(self) -> str | None:
        """Its environment's name, in a run of several."""
        return self.task.env if isinstance(self.task, MixedTask) else None

    def branches(self) -> list["Episode"]:
        """An episode for each conversation. Only an agent that rewrites its history has several."""
        ends = [place for place, turn in enumerate(self.turns[:-1], 1) if turn.restart]
        return [
            replace(self, opening=self.turns[start - 1].results if start else self.opening, turns=self.turns[start:end])
            for start, end in pairwise([0, *ends, len(self.turns)])
        ]

    def messages(self) -> list[Message]:
        return [*self.opening, *(message for turn in self.turns for message in (turn.reply.message(), *turn.results))]


@dataclass(frozen=True, kw_only=True)
class Group:
    """Episodes of one task, whose rewards are compared with each other."""

    task: Task
    episodes: tuple[Episode, ...]


def text_of(message: Message) -> str:
    """A message's text, whether its content is a string or a list of parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)

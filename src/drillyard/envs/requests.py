"""Turns that are requests to a model's API: what a request may ask of a player, and what it is told in return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from drillyard.core.episode import Message, Reply, Stop, Turn
from drillyard.envs.base import Env, WholeTurnEnv


@dataclass(frozen=True, kw_only=True)
class TurnOptions:
    """One of the `required` tools must be called, if there are any. A reply with no call must fit `json_schema`.

    If `strict`, calls are held to their tools' schemas even where none is required.
    """

    required: Sequence[str] = ()
    strict: bool = False
    several_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    top_p: float | None = None
    seed: int | None = None
    logprobs: bool = False

    def trim(self, reply: Reply) -> Reply:
        """Without the text from a stop string on, or the calls after the only one allowed."""
        end = min((reply.text.index(stop) for stop in self.stop if stop in reply.text), default=None)
        return replace(reply, text=reply.text[:end], calls=reply.calls if self.several_calls else reply.calls[:1])

    def is_complete(self, reply: Reply) -> bool:
        """Whether a reply that is still being written has reached a stop string, or the end of its only call."""
        called = not self.several_calls and any(call.error is None for call in reply.calls)
        return called or any(stop in reply.text for stop in self.stop)

    def limited(self, turn: Turn) -> bool:
        """Whether the turn ended at the request's own token limit."""
        return isinstance(turn, Answer) and turn.completion_tokens == self.max_tokens


@dataclass(frozen=True, kw_only=True)
class Answer(Turn):
    """A model's turn, with what an API reports of it. `logprobs` pairs each token's text with its log-prob.

    If `trimmed`, its tokens end at a stop string or at its only call, and a later turn cannot continue them.
    """

    prompt_tokens: int = 0
    completion_tokens: int = 0
    logprobs: tuple[tuple[str, float], ...] = ()
    trimmed: bool = False


class Refusal(Stop):
    """Raised by a player for a request that no model could be given. It is the fault of whoever made the request."""


class Requester(WholeTurnEnv):
    """An environment each of whose turns is a request. A turn that is cut off does not end its episode."""

    options: TurnOptions = TurnOptions()
    """Those of the request that is waiting."""

    async def refuse(self, why: Stop) -> tuple[Message, ...]:
        """Answer that request with an error. Return all the messages of the next, or none if there is no next."""
        raise NotImplementedError


def options_of(env: Env) -> TurnOptions | None:
    return env.options if isinstance(env, Requester) else None

"""Whether a template and a call syntax work together, found by playing a short episode through them."""

from collections.abc import Callable, Sequence

from drillyard.core.episode import Reply, ToolCall, ToolSchema
from drillyard.engine.chat.boundaries import TurnBoundaries
from drillyard.engine.chat.dialogue import Dialogue
from drillyard.engine.chat.messages import user
from drillyard.engine.chat.syntax import Syntax

_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer"}},
    "required": ["city"],
}
_TOOL = {"type": "function", "function": {"name": "forecast", "description": "Tool-text", "parameters": _PARAMETERS}}
_OPENING = [{"role": "system", "content": "System-text"}, user("User-text")]
_RESULTS = [{"role": "tool", "name": "forecast", "content": text} for text in ("Result-one", "Result-two")]
_CALL = ToolCall(name="forecast", arguments={"city": "Oslo", "days": 2})


def works(boundaries: TurnBoundaries, syntax: Syntax) -> bool:
    """True if the model sees all that it is told, and what the template writes for it reads back the same."""
    dialogue = Dialogue(boundaries, syntax, [_TOOL])
    decode = boundaries.renderer.vocabulary.decode
    opening = decode(dialogue.open(_OPENING))
    if not all(text in opening for text in ("System-text", "User-text", "Tool-text", "forecast", "days")):
        return False
    for reply, results in ((Reply(calls=(_CALL,)), _RESULTS), (Reply(text="Reply-text"), _OPENING[1:])):
        sampled = boundaries.own(reply.message(), syntax.separator)
        if dialogue.parse(sampled)[0] != reply:
            return False
        following = decode(dialogue.follow(sampled, reply, results))
        if not all(result["content"] in following for result in results):
            return False
    return True


def chat_tokens(dialogue_for: Callable[[Sequence[ToolSchema]], Dialogue]) -> list[int]:
    """The tokens of two exchanges with no tools, with a system message and without."""
    exchange = [_OPENING[1], Reply(text="Reply-text").message()]
    return [t for start in (_OPENING[:1], []) for t in dialogue_for([]).demonstration([*start, *exchange * 2])[0]]


def episode_tokens(dialogue_for: Callable[[Sequence[ToolSchema]], Dialogue]) -> list[int]:
    """The tokens of an episode with a call, its result and a reply: all that a template writes around them."""
    conversation = [*_OPENING, Reply(calls=(_CALL,)).message(), _RESULTS[0], Reply(text="Reply-text").message()]
    return dialogue_for([_TOOL]).demonstration(conversation)[0]

"""A model behind an OpenAI-compatible URL as a player. The server renders the prompt and parses the calls."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from drillyard.core.episode import Message, Outcome, Reply, Stop, ToolCall, Turn, text_of
from drillyard.core.images import data_url, pieces
from drillyard.core.seeds import derive
from drillyard.envs.session import Session
from drillyard.interop.openai.client import Completions, EndpointError

# Reasons to stop that were the server's and not the model's.
_INTERRUPTED = ("content_filter", "error", "abort")


@dataclass(frozen=True, kw_only=True)
class EndpointPolicy:
    """With no `max_turn_tokens`, the server's own limit holds."""

    server: Completions
    temperature: float = 1.0
    max_turn_tokens: int | None = None

    def join(self, session: Session, seed: int) -> "EndpointPlayer":
        return EndpointPlayer(self, session, seed)


class EndpointPlayer:
    """Keeps the conversation in the server's form, where each call has an id and each result names its call's."""

    def __init__(self, policy: EndpointPolicy, session: Session, seed: int) -> None:
        self._policy = policy
        self._seed = seed
        self._tools = list(session.schemas())
        self._history: list[Message] = []
        self._ids: set[str] = set()
        self._unanswered: deque[str] = deque()
        self._turns = 0

    async def act(self, messages: Sequence[Message]) -> Turn:
        for message in messages:
            self._remember(message)
        policy = self._policy
        request = {
            "messages": list(_with_images(self._history)),
            "tools": self._tools or None,
            "temperature": policy.temperature,
            "max_tokens": policy.max_turn_tokens,
            "seed": derive(self._seed, self._turns) % 2**31,
        }
        try:
            answer = await policy.server.complete({key: value for key, value in request.items() if value is not None})
            message, turn = self._read(answer)
        except EndpointError as error:
            if error.context_full:
                raise Stop(Outcome.OUT_OF_TOKENS if self._turns else Outcome.PROMPT_TOO_LONG, str(error)) from None
            raise Stop(Outcome.ENV_ERROR, f"the endpoint {policy.server.name} failed: {error}") from None
        self._turns += 1
        self._remember(message)
        return turn

    def _read(self, answer: Any) -> tuple[Message, Turn]:
        try:
            choice = answer["choices"][0]
            message, finish = choice["message"], choice.get("finish_reason")
            if finish in _INTERRUPTED:
                raise EndpointError(f"it stopped the answer, with finish_reason {finish}")
            sent = message.get("tool_calls") or []
            cut = finish == "length"
            calls = tuple(_call(call["function"], cut and call is sent[-1]) for call in sent)
            text = text_of(message) or str(message.get("refusal") or "")
            reasoning = str(message.get("reasoning_content") or message.get("reasoning") or "")
        except (KeyError, IndexError, TypeError, AttributeError):
            shown = self._policy.server.excerpt(json.dumps(answer, ensure_ascii=False))
            raise EndpointError(f"its answer is not a chat completion: {shown}") from None
        kept = {
            key: message[key]
            for key in ("reasoning_content", "reasoning", "reasoning_details", "tool_calls")
            if message.get(key)
        }
        turn = Turn(reply=Reply(text=text, calls=calls, reasoning=reasoning), cut=cut)
        return {"role": "assistant", "content": text} | kept, turn

    def _remember(self, message: Message) -> None:
        """Results come in the order of their calls."""
        if message["role"] == "tool" and self._unanswered:
            message = {"role": "tool", "tool_call_id": self._unanswered.popleft(), "content": text_of(message)}
        elif calls := message.get("tool_calls"):
            message = message | {"tool_calls": [self._identified(call) for call in calls]}
            self._unanswered = deque(call["id"] for call in message["tool_calls"])
        self._history.append(message)

    def _identified(self, call: dict[str, Any]) -> dict[str, Any]:
        """Some servers leave an id out or use it twice, and many refuse a history with arguments that are not JSON."""
        given, number = call.get("id"), len(self._ids)
        while not (given and isinstance(given, str)) or given in self._ids:
            given, number = f"call{number:05}", number + 1
        self._ids.add(given)
        read = _call(call["function"], cut=False)
        function = {"name": read.name, "arguments": json.dumps(_object(read.arguments) or {}, ensure_ascii=False)}
        return call | {"id": given, "type": "function", "function": function}


def _with_images(history: Sequence[Message]) -> Iterator[Message]:
    """A tool's message can hold only text, so its images follow the turn's results as the user's."""
    waiting: list[Message] = []
    for message, following in pairwise([*history, {"role": ""}]):
        parts = [
            {"type": "text", "text": piece}
            if isinstance(piece, str)
            else {"type": "image_url", "image_url": {"url": data_url(piece)}}
            for piece in pieces(text_of(message))
        ]
        images = [part for part in parts if "image_url" in part and message["role"] != "assistant"]
        if message["role"] == "tool":
            waiting += images
        yield message | {"content": parts} if images and message["role"] != "tool" else message
        if waiting and following["role"] != "tool":
            yield {"role": "user", "content": waiting}
            waiting = []


def _call(function: dict[str, Any], cut: bool) -> ToolCall:
    """Arguments that are not a JSON object stay as written, and the session tells the model so."""
    name, written = str(function.get("name") or ""), function.get("arguments")
    if (arguments := _object(written)) is not None:
        return ToolCall(name=name, arguments=arguments)
    if cut:
        return ToolCall(name=name, error="the call was cut off")
    return ToolCall(name=name, arguments=written or {})


def _object(value: Any) -> dict[str, Any] | None:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None

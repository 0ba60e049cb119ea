"""A model behind an OpenAI-compatible URL as a player. The server renders the prompt and parses the calls."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from drillyard.core.call_shapes import call_shapes, with_misshapen_call
from drillyard.core.episode import Message, Outcome, Reply, Stop, ToolCall, ToolSchema, Turn, text_of
from drillyard.core.seeds import derive
from drillyard.envs.requests import Answer, TurnOptions, options_of
from drillyard.envs.session import Session
from drillyard.interop.openai.client import Completions, EndpointError
from drillyard.interop.openai.messages import with_images

# Reasons to stop that were the server's and not the model's.
_INTERRUPTED = ("content_filter", "error", "abort")
_USAGE = ("prompt_tokens", "completion_tokens")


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
        self._session = session
        self._tools = list(session.schemas())
        self._history: list[Message] = []
        self._ids: set[str] = set()
        self._unanswered: deque[str] = deque()
        self._turns = 0

    async def act(self, messages: Sequence[Message]) -> Turn:
        for message in messages:
            self._remember(message)
        policy, options = self._policy, options_of(self._session.env) or TurnOptions()
        request = {
            "messages": list(with_images(self._history)),
            "tools": self._tools or None,
            "temperature": policy.temperature,
            "max_tokens": min(filter(None, [policy.max_turn_tokens, options.max_tokens]), default=None),
            "seed": derive(self._seed, self._turns) % 2**31,
        } | _keys(options, self._tools)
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
            usage = {key: int((answer.get("usage") or {}).get(key) or 0) for key in _USAGE}
            scored = (choice.get("logprobs") or {}).get("content") or ()
            logprobs = tuple((str(each["token"]), float(each["logprob"])) for each in scored)
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            shown = self._policy.server.excerpt(json.dumps(answer, ensure_ascii=False))
            raise EndpointError(f"its answer is not a chat completion: {shown}") from None
        kept = {
            key: message[key]
            for key in ("reasoning_content", "reasoning", "reasoning_details", "tool_calls")
            if message.get(key)
        }
        reply = Reply(text=text, calls=calls, reasoning=reasoning)
        if self._tools and not calls:  # A server passes on as text a call that it could not read.
            reply = with_misshapen_call(reply, call_shapes(tool["function"]["name"] for tool in self._tools))
        turn = Answer(
            reply=reply,
            raw=text if reply.calls != calls else "",
            cut=cut,
            prompt_tokens=usage["prompt_tokens"],
            completion_tokens=usage["completion_tokens"],
            logprobs=logprobs,
        )
        return {"role": "assistant", "content": text} | kept, turn

    def _remember(self, message: Message) -> None:
        """Results come in the order of their calls."""
        if message["role"] == "tool" and self._unanswered:
            message = {"role": "tool", "tool_call_id": self._unanswered.popleft(), "content": text_of(message)}
        elif message["role"] == "tool" and self._turns:  # The error for a call that came as text, and so has no id.
            message = {"role": "user", "content": text_of(message)}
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


def _keys(options: TurnOptions, tools: Sequence[ToolSchema]) -> dict[str, Any]:
    """What a function agent asked for, to be asked of the server in turn."""
    keys: dict[str, Any] = {"stop": list(options.stop) or None, "top_p": options.top_p}
    if len(options.required) == 1 < len(tools):
        keys["tool_choice"] = {"type": "function", "function": {"name": options.required[0]}}
    elif options.required:
        keys["tool_choice"] = "required"
    if tools and not options.several_calls:
        keys["parallel_tool_calls"] = False
    if options.json_schema is not None:
        schema = {"name": "reply", "schema": options.json_schema}
        keys["response_format"] = {"type": "json_schema", "json_schema": schema}
    return keys | {"logprobs": options.logprobs or None}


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

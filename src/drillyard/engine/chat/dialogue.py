"""The tokens of one episode, built by appending."""

from collections.abc import Sequence
from functools import cached_property

from drillyard.core.call_shapes import Shapes, call_shapes, with_misshapen_call
from drillyard.core.episode import Message, Reply, ToolSchema
from drillyard.core.errors import InputError
from drillyard.engine.chat.boundaries import TurnBoundaries
from drillyard.engine.chat.dialects import with_our_calls
from drillyard.engine.chat.messages import assistant, normalize
from drillyard.engine.chat.schemas import signature
from drillyard.engine.chat.syntax import Signatures, Syntax, read_reply
from drillyard.engine.chat.templates import fallback_in


class Dialogue:
    """`open`, then for each turn sample, `parse` and `follow`. Sampled tokens are never tokenized again."""

    def __init__(self, boundaries: TurnBoundaries, syntax: Syntax, tools: Sequence[ToolSchema]) -> None:
        self._boundaries = boundaries
        self._syntax = syntax
        self._tools = tuple(tools)

    def open(self, messages: Sequence[Message]) -> list[int]:
        """The first prompt, ending with the generation prompt."""
        if not messages:
            raise InputError("A conversation needs a system or user message before the assistant speaks.")
        return list(self._boundaries.renderer.prompt(self._renderable(messages), self._tools))

    def parse(self, sampled: Sequence[int]) -> tuple[Reply, str]:
        """The reply, and its raw text without the stop token. With no stop token at its end, `sampled` was cut."""
        stopped = len(sampled) > 0 and sampled[-1] in self._boundaries.stop_ids
        decode = self._boundaries.renderer.vocabulary.decode
        raw = decode(sampled[:-1] if stopped else sampled)
        if not self._tools:
            return read_reply(self._boundaries.unwrap(raw), self._syntax, {}), raw
        if self._syntax.parse:
            reply = self._syntax.parse(decode(sampled), self._boundaries.prompt, self._tools)
        else:
            text = self._boundaries.unwrap(raw)
            if fallback_in(self._boundaries.renderer.template):
                text = with_our_calls(text, self._syntax, self._signatures)
            reply = read_reply(text, self._syntax, self._signatures)
        return with_misshapen_call(reply, call_shapes(self._signatures)), raw

    def follow(self, sampled: Sequence[int], reply: Reply, results: Sequence[Message]) -> list[int]:
        """The tokens after `sampled`: the results and the next generation prompt. A cut turn is closed first."""
        stopped = len(sampled) > 0 and sampled[-1] in self._boundaries.stop_ids
        tokens = self._boundaries.after(self._renderable(results))
        return tokens if stopped else [self._boundaries.end_id, *tokens]

    def spelled(self, reply: Reply) -> str:
        """The text that a model would write for `reply`, without the stop token."""
        return self._boundaries.renderer.vocabulary.decode(
            self._boundaries.own(reply.message(), self._syntax.separator)[:-1]
        )

    def demonstration(self, messages: Sequence[Message]) -> tuple[list[int], list[bool]]:
        """The tokens of an episode in which the model wrote the assistant's messages, and True on those it wrote.

        Messages after the assistant's last are dropped, so a conversation without one has no tokens. A message with
        a `weight` of 0 is only context.
        """
        tokens: list[int] = []
        own: list[bool] = []
        heard: list[Message] = []
        for given in messages:
            message = normalize(given)
            if message["role"] != "assistant":
                heard.append(message)
                continue
            context = self._boundaries.after(heard) if tokens else self.open(heard)
            written = self._boundaries.own(message, self._syntax.separator)
            tokens += context + written
            own += [False] * len(context) + [given.get("weight") != 0] * len(written)
            heard = []
        return tokens, own

    def shapes(self) -> Shapes:
        """All that may be read as the beginning of a call, sound or broken."""
        common, own = call_shapes(self._signatures), self._syntax
        return Shapes(
            anywhere="|".join(filter(None, [common.anywhere, own.begins])),
            line="|".join(filter(None, [common.line, own.begins_line])),
        )

    @cached_property
    def _signatures(self) -> Signatures:
        functions = (tool.get("function", tool) for tool in self._tools)
        return {function["name"]: signature(function.get("parameters") or {}) for function in functions}

    def _renderable(self, messages: Sequence[Message]) -> list[Message]:
        """Where the template takes one call a turn, a turn with several is given as the text that the model wrote."""
        separator, normal = self._syntax.separator, list(map(normalize, messages))
        return [
            assistant(self._boundaries.body(message, separator))
            if separator is not None and len(message.get("tool_calls", ())) > 1
            else message
            for message in normal
        ]

"""Where a template begins and ends the assistant's turn, measured on stub conversations.

Nothing here renders an episode's history. Templates rewrite earlier turns (Qwen3 drops their reasoning), and a token
must be trained in the context it was sampled in.
"""

import json
from collections.abc import Sequence
from itertools import takewhile

from drillyard.core.episode import Message, Reply, ToolCall
from drillyard.core.errors import InputError
from drillyard.engine.chat.dialects import reasoning_tags, with_our_tags
from drillyard.engine.chat.messages import assistant, user
from drillyard.engine.chat.renderer import Renderer, any_of, break_tokens
from drillyard.engine.chat.syntax import END_THINK, THINK

_MARK = "Zq7mark"
_ASK, _SAY = user("?"), assistant(_MARK)
_CALL = Reply(calls=(ToolCall(name=_MARK),)).message()


class UnusableTemplate(InputError):
    """The template renders, but a dialogue cannot be built on it. The message completes "the template ..."."""


class TurnBoundaries:
    """`end_id` closes the turn that a model is writing. A few templates close past turns with another token."""

    def __init__(self, renderer: Renderer, stop_ids: frozenset[int]) -> None:
        self.renderer = renderer
        self._vocabulary = vocabulary = renderer.vocabulary
        self.prompt = renderer.text([_ASK], prompt=True)
        self._prompt_ids = vocabulary.encode(self.prompt)
        self._head, said, tail = renderer.text([_ASK, _SAY], prompt=False).partition(_MARK)
        if not said:
            raise UnusableTemplate("drops the text of messages")
        past_tail = renderer.text([_ASK, _SAY, _ASK], prompt=True).partition(_MARK)[2]
        past_end_id = self._closing_id(past_tail, stop_ids)
        if past_end_id is None:
            raise UnusableTemplate("has no end-of-turn token")
        self._past_end_id = past_end_id
        self._past_end = vocabulary.added[past_end_id]
        end_id = None if self._past_end in tail else self._closing_id(tail, stop_ids)
        self.end_id = past_end_id if end_id is None else end_id
        self.stop_ids = stop_ids | {self.end_id}

        closing = tail.partition(vocabulary.added[self.end_id])[0]
        self._suffix = tail[len(closing) :]
        self._closing = closing.strip()
        opening = self._head.removeprefix(self.prompt) if self._head.startswith(self.prompt) else ""
        self._opening = "" if END_THINK in opening else opening.strip()
        self._thinking = self.prompt.rstrip().endswith(THINK)
        self._tags = reasoning_tags(renderer.template)
        self._opened = next((start for start, _ in self._tags if self.prompt.rstrip().endswith(start)), "")
        stops = (vocabulary.added[index] for index in self.stop_ids if index in vocabulary.added)
        self._forbidden = any_of({*vocabulary.special, *stops} - {THINK, END_THINK})
        self._ends_in_stub: dict[str, int] = {}

    def unwrap(self, text: str) -> str:
        """Sampled text without the template's wrapping, and with the reasoning tag that the prompt opened."""
        text = with_our_tags(self._opened + text, self._tags)
        if self._opening:
            before, found, after = text.partition(self._opening)
            if found:
                thought = before.removeprefix(THINK).partition(END_THINK)[0]
                text = f"{THINK}{thought}{END_THINK}{after}" if thought.strip() else after
        if self._closing:
            text = text.rstrip().removesuffix(self._closing)
        return THINK + text if self._thinking else text

    def after(self, results: Sequence[Message]) -> list[int]:
        """The tokens from just after the assistant's terminator to the end of the next generation prompt."""
        role = "tool" if results and results[0]["role"] == "tool" else "user"
        stub = [_ASK, _CALL if role == "tool" else _SAY]
        if role not in self._ends_in_stub:
            text = self.renderer.text([*stub, {"role": role, "name": "f", "content": "?"}], prompt=True)
            self._ends_in_stub[role] = text.partition(_MARK)[0].count(self._past_end) + 1
        ids = self.renderer.prompt([*stub, *results])
        position = 0
        try:
            for _ in range(self._ends_in_stub[role]):
                position = ids.index(self._past_end_id, position) + 1
        except ValueError:
            raise InputError(
                f"The chat template does not end the assistant's turn with {self._past_end} before "
                f'{results[0]["role"] if results else "assistant"} messages. Set tool_format = "hermes" or '
                "chat_template."
            ) from None
        return list(ids[position:])

    def own(self, message: Message, separator: str | None) -> list[int]:
        """The tokens that a model would sample to write `message`, with its terminator."""
        text = json.dumps(message, ensure_ascii=False).encode(errors="replace").decode()
        body = self.body(json.loads(break_tokens(text, self._forbidden)), separator)
        # In its context, since some tokenizers put a space before a text's first word.
        ids, start = self._vocabulary.encode(self.prompt + body), len(self._prompt_ids)
        return [*(ids[start:] if ids[:start] == self._prompt_ids else self._vocabulary.encode(body)), self.end_id]

    def body(self, message: Message, separator: str | None = None) -> str:
        """The text that a model would write for `message`. With a `separator`, calls are rendered one at a time."""
        calls = message.get("tool_calls", ())
        if separator is not None and len(calls) > 1:
            return separator.join(self.body(message | {"tool_calls": [call]}) for call in calls)
        text = self._closed(message)
        if text.startswith(self.prompt):
            return text[len(self.prompt) :]
        # The generation prompt says something about reasoning that a finished turn does not.
        inline, _, content = message["content"].rpartition(END_THINK)
        reasoning = message.get("reasoning_content") or inline.replace(THINK, "")
        answer = {key: value for key, value in message.items() if key != "reasoning_content"}
        text = self._closed(answer | {"content": content.lstrip()})
        shared = sum(takewhile(bool, map(str.__eq__, text, self._head)))
        body = text[shared:]
        return f"{reasoning.strip()}\n{END_THINK}\n\n{body}" if self._thinking else body

    def _closed(self, message: Message) -> str:
        """A conversation that ends with `message`, up to its terminator."""
        return self.renderer.text([_ASK, message], prompt=False).removesuffix(self._suffix)

    def _closing_id(self, tail: str, stop_ids: frozenset[int]) -> int | None:
        """Of the control tokens that `tail` begins with, the first that is a known stop, or else the first."""
        ids = (index for index in self._vocabulary.encode(tail[:200]) if self._vocabulary.decode([index]).strip())
        run = list(takewhile(self._vocabulary.added.__contains__, ids))
        return next((index for index in run if index in stop_ids), run[0] if run else None)

"""One template with one set of arguments: messages to text, and to tokens in which content is only ever text."""

import contextlib
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drillyard.core.episode import Message, ToolSchema
from drillyard.core.errors import InputError, describe
from drillyard.core.images import digests_in, pieces

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ImageTokens = Callable[[Path], Sequence[int]]


class Vocabulary:
    """A tokenizer, with what is slow to ask of it worked out once."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", images: ImageTokens | None = None) -> None:
        self.tokenizer, self._images = tokenizer, images
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.added: dict[int, str] = {index: token.content for index, token in added.items()}
        self.special: frozenset[str] = frozenset(token.content for token in added.values() if token.special)
        self.options = frozenset(inspect.signature(tokenizer.apply_chat_template).parameters)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def encode_with_images(self, text: str) -> list[int]:
        if self._images is None:
            raise InputError("There is an image, and images need Drillyard's own sampler, in one process.")
        return [token for p in pieces(text) for token in (self.encode(p) if isinstance(p, str) else self._images(p))]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def check_arguments(self, arguments: Any) -> None:
        """`apply_chat_template` would take its own options out of the template's arguments without a word."""
        if not isinstance(arguments, Mapping):
            raise InputError(f"chat_template_kwargs must be a table of names and values, not {arguments!r:.60}")
        for name in arguments:
            if not (isinstance(name, str) and name.isidentifier()) or name in self.options | {"messages"}:
                raise InputError(f"chat_template_kwargs cannot set {name!r}: it is not an argument of the template.")


class Renderer:
    """Messages must be normalized. Whatever the template raises becomes an `InputError`."""

    def __init__(self, vocabulary: Vocabulary, template: str, arguments: Mapping[str, Any]) -> None:
        self.vocabulary = vocabulary
        self.template = template
        self._arguments = dict(arguments)
        self._control = any_of(
            token for token in vocabulary.added.values() if token in vocabulary.special or token in template
        )
        # The members of a group share their opening, and many of their results.
        self._cached_prompt = lru_cache(maxsize=256)(self._prompt)

    def text(self, messages: Sequence[Message], *, prompt: bool) -> str:
        return self._apply(messages, add_generation_prompt=prompt, tokenize=False)

    def prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> tuple[int, ...]:
        """The tokens of `messages` and the generation prompt. Only the template can write a control token."""
        return self._cached_prompt(json.dumps([messages, tools], ensure_ascii=False, default=dict))

    def _prompt(self, chat: str) -> tuple[int, ...]:
        chat = chat.encode(errors="replace").decode()  # A lone surrogate would stop the tokenizer.
        if digests_in(chat):
            text = self._apply_to(break_tokens(chat, self._control), tokenize=False)
            return tuple(self.vocabulary.encode_with_images(text))
        if self._control.search(chat):
            # Older versions of transformers would hand the option to the template, which ignores it.
            if "sanitize_control_tokens" in self.vocabulary.options:
                with contextlib.suppress(InputError):  # Some tokenizers have no other way to spell the token.
                    return tuple(self._apply_to(chat, tokenize=True, return_dict=False, sanitize_control_tokens=True))
            chat = break_tokens(chat, self._control)
        return tuple(self.vocabulary.encode(self._apply_to(chat, tokenize=False)))

    def _apply_to(self, chat: str, **options: Any) -> Any:
        messages, tools = json.loads(chat)
        return self._apply(messages, tools=tools or None, add_generation_prompt=True, **options)

    def _apply(self, messages: Sequence[Message], **options: Any) -> Any:
        try:
            return self.vocabulary.tokenizer.apply_chat_template(
                list(messages), chat_template=self.template, **options, **self._arguments
            )
        except Exception as error:
            roles = ", ".join(str(message["role"]) for message in messages[:8]) or "none"
            raise InputError(
                f"The chat template failed on messages with roles {roles}: {describe(error).rstrip('.')}. "
                "Check the messages and chat_template_kwargs, or set chat_template."
            ) from error


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")


def break_tokens(text: str, tokens: re.Pattern[str]) -> str:
    """`text` with a zero-width space inside each of `tokens`, so that a tokenizer reads them as text."""
    return tokens.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)

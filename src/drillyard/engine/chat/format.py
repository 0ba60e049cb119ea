"""Chooses how to talk to a model: its own template and call syntax where they work, and a stated fallback elsewhere."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, get_args

from drillyard.core.episode import ToolSchema
from drillyard.core.errors import InputError, suggest
from drillyard.engine.chat import templates
from drillyard.engine.chat.boundaries import TurnBoundaries, UnusableTemplate
from drillyard.engine.chat.compact import COMPACT
from drillyard.engine.chat.dialogue import Dialogue
from drillyard.engine.chat.native import HERMES, NATIVE
from drillyard.engine.chat.probe import works
from drillyard.engine.chat.renderer import ImageTokens, Renderer, Vocabulary
from drillyard.engine.chat.response import response_syntax, response_template_for
from drillyard.engine.chat.syntax import Syntax

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["ChatFormat", "Dialogue"]

# `auto` is the model's own syntax, or else Hermes's; `auto-compact` is the model's own, or else compact calls.
ToolFormat = Literal["auto", "auto-compact", "compact", "hermes", "native"]

_TOOL_FORMATS = get_args(ToolFormat)
_FALLBACKS = {"compact": COMPACT, "hermes": HERMES}


class ChatFormat:
    """The format of one model, shared by warm-up, GRPO and evaluation.

    The `stop_ids` given are the checkpoint's; the tokenizer's eos and the template's end-of-turn token join them.
    The `template` given replaces the tokenizer's. The attribute is Jinja text with which a stock `apply_chat_template`
    writes our prompts: it holds any fallback, and `template_kwargs` as defaults. `description` says what was chosen.
    With `response_template`, the tokenizer's reads a call syntax that we have no reader for.
    """

    stop_ids: frozenset[int]
    end_id: int
    description: str
    tool_format: ToolFormat  # What an `auto` came to.
    template: str

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        stop_ids: Iterable[int] = (),
        template: str | None = None,
        tool_format: ToolFormat = "auto",
        template_kwargs: Mapping[str, Any] = MappingProxyType({}),
        response_template: bool = False,
        images: ImageTokens | None = None,
    ) -> None:
        if tool_format not in _TOOL_FORMATS:
            raise InputError(f"There is no tool_format {tool_format!r}. {suggest(str(tool_format), _TOOL_FORMATS)}")
        if template is not None and "messages" not in template:
            raise InputError(f"chat_template must be Jinja text that renders `messages`, not {template!r:.60}")
        self._vocabulary = Vocabulary(tokenizer, images)
        self._vocabulary.check_arguments(template_kwargs)
        self._defaults = dict(template_kwargs)
        self.stop_ids = frozenset(index for index in (*stop_ids, tokenizer.eos_token_id) if index is not None)

        whose = "the model's own chat template" if template is None else "the given chat template"
        sources = _own_templates(tokenizer) if template is None else [template]
        automatic = tool_format not in _FALLBACKS
        # An export goes on in the fallback that it was trained in.
        trained_in = next(filter(None, map(templates.fallback_in, sources)), None) if automatic else None
        self._fallback: templates.FallbackName = trained_in or ("compact" if "compact" in tool_format else "hermes")
        native = list(NATIVE) if automatic and not trained_in else []
        if native and response_template and getattr(tokenizer, "response_template", None):
            native.append(response_syntax(tokenizer))
        try:
            self.template, self._syntax, boundaries = self._choose(sources, native)
            its = "" if templates.fallback_in(self.template) else "its "
            self.description = f"Using {whose} with {its}{self._syntax.name} tool calls."
        except UnusableTemplate as flaw:
            why = f"{whose} {flaw}" if sources else "the model has no chat template"
            self.template, self._syntax, boundaries = self._choose([self._plain_template(why)], [])
            self.description = (
                f"Using a plain User/Assistant template with {self._syntax.name} tool calls, because {why}."
            )
        self.tool_format = templates.fallback_in(self.template) or "native"
        if tool_format == "native" != self.tool_format:
            raise InputError(f'tool_format cannot be "native": {whose} has no call syntax that can be read here.')
        self.stop_ids, self.end_id = boundaries.stop_ids, boundaries.end_id
        self._cached_boundaries = lru_cache(maxsize=16)(self._boundaries)

    def dialogue(self, tools: Sequence[ToolSchema], template_kwargs: Mapping[str, Any] | None = None) -> Dialogue:
        """One episode's dialogue. A task's `template_kwargs` override the recipe's."""
        arguments = {} if template_kwargs is None else template_kwargs
        self._vocabulary.check_arguments(arguments)
        return Dialogue(self._cached_boundaries(json.dumps(dict(arguments), default=str)), self._syntax, tools)

    def response_template(self) -> dict[str, Any] | None:
        """With which transformers reads our calls, unless the syntax is the one that the tokenizer came with."""
        if not templates.fallback_in(self.template):
            return None
        boundaries = self._cached_boundaries("{}")
        anchor = boundaries.prompt.rpartition("?")[2].partition(self._vocabulary.added[self.end_id])
        return response_template_for(
            self._syntax, (anchor[2] or anchor[0]).lstrip(), self._vocabulary.added[self.end_id]
        )

    def _boundaries(self, arguments: str) -> TurnBoundaries:
        try:
            return TurnBoundaries(Renderer(self._vocabulary, self.template, json.loads(arguments)), self.stop_ids)
        except UnusableTemplate as flaw:
            raise InputError(f"With chat_template_kwargs {arguments}, the chat template {flaw}.") from None

    def _choose(self, sources: Sequence[str], native: Sequence[Syntax]) -> tuple[str, Syntax, TurnBoundaries]:
        """The first candidate that works. If every one raises, the template is broken and no fallback hides that."""
        failures: list[InputError] = []
        for source, syntaxes in _candidates(sources, native, self._fallback):
            template = templates.with_defaults(source, self._defaults)
            try:
                boundaries = TurnBoundaries(Renderer(self._vocabulary, template, {}), self.stop_ids)
                for syntax in syntaxes:
                    if works(boundaries, syntax):
                        return template, syntax, boundaries
                raise UnusableTemplate("loses part of a conversation")
            except InputError as failure:
                failures.append(failure)
        flaws = (failure for failure in failures if isinstance(failure, UnusableTemplate))
        raise next(flaws, failures[0] if failures else UnusableTemplate("is missing"))

    def _plain_template(self, why: str) -> str:
        tokenizer, added = self._vocabulary.tokenizer, self._vocabulary.added
        ends = [added[index] for index in (tokenizer.eos_token_id, *sorted(self.stop_ids)) if index in added]
        if not ends:
            raise InputError(f"No token can end a turn: {why}, and the tokenizer has no eos token. Set chat_template.")
        adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        return templates.plain(bos=tokenizer.bos_token if adds_bos else "", eos=ends[0])


def _own_templates(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    stored = tokenizer.chat_template
    if isinstance(stored, Mapping):
        return [stored[name] for name in ("tool_use", "default") if name in stored]
    return [stored] if stored else []


def _candidates(
    sources: Sequence[str], native: Sequence[Syntax], fallback: templates.FallbackName
) -> Iterator[tuple[str, Sequence[Syntax]]]:
    """Templates and the syntaxes to try on each, the closest to what the model was trained on first."""
    if native:
        yield from ((source, native) for source in sources)
    for source in reversed(sources):
        for parts in (False, True):
            for system_role in ("system", "user"):
                yield (
                    templates.with_tools(source, fallback, system_role=system_role, parts=parts),
                    (_FALLBACKS[fallback],),
                )

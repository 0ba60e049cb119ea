"""Chooses how to talk to a model: its own template and call syntax where they work, and a stated fallback elsewhere."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from drillyard.chat import templates
from drillyard.chat.compact import COMPACT
from drillyard.chat.dialogue import Dialogue
from drillyard.chat.native import NATIVE
from drillyard.chat.probe import works
from drillyard.chat.renderer import Renderer, Vocabulary
from drillyard.chat.syntax import Syntax
from drillyard.chat.turns import Turns, UnusableTemplate
from drillyard.episode import ToolSchema
from drillyard.errors import InputError, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["ChatFormat", "Dialogue"]

_TOOL_FORMATS = ("auto", "compact")


class ChatFormat:
    """The format of one model, shared by warm-up, GRPO and evaluation.

    The `stop_ids` given are the checkpoint's; the tokenizer's eos and the template's end-of-turn token join them.
    The `template` given replaces the tokenizer's. The attribute is Jinja text with which a stock `apply_chat_template`
    writes our prompts: it holds any fallback, and `template_kwargs` as defaults. `description` says what was chosen.
    """

    stop_ids: frozenset[int]
    end_id: int
    description: str
    template: str

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        stop_ids: Iterable[int] = (),
        template: str | None = None,
        tool_format: Literal["auto", "compact"] = "auto",
        template_kwargs: Mapping[str, Any] = MappingProxyType({}),
    ) -> None:
        if tool_format not in _TOOL_FORMATS:
            raise InputError(f"There is no tool_format {tool_format!r}. {suggest(str(tool_format), _TOOL_FORMATS)}")
        if template is not None and "messages" not in template:
            raise InputError(f"chat_template must be Jinja text that renders `messages`, not {template!r:.60}")
        self._vocabulary = Vocabulary(tokenizer)
        self._vocabulary.check_arguments(template_kwargs)
        self._defaults = dict(template_kwargs)
        self.stop_ids = frozenset(index for index in (*stop_ids, tokenizer.eos_token_id) if index is not None)

        whose = "the model's own chat template" if template is None else "the given chat template"
        sources = _own_templates(tokenizer) if template is None else [template]
        try:
            self.template, self._syntax, turns = self._choose(sources, native=tool_format == "auto")
            calls = "compact tool calls" if self._syntax is COMPACT else f"its {self._syntax.name} tool calls"
            self.description = f"Using {whose} with {calls}."
        except UnusableTemplate as flaw:
            why = f"{whose} {flaw}" if sources else "the model has no chat template"
            self.template, self._syntax, turns = self._choose([self._plain_template(why)], native=False)
            self.description = f"Using a plain User/Assistant template with compact tool calls, because {why}."
        self.stop_ids, self.end_id = turns.stop_ids, turns.end_id
        self._cached_turns = lru_cache(maxsize=16)(self._turns)

    def dialogue(self, tools: Sequence[ToolSchema], template_kwargs: Mapping[str, Any] | None = None) -> Dialogue:
        """One episode's dialogue. A task's `template_kwargs` override the recipe's."""
        arguments = {} if template_kwargs is None else template_kwargs
        self._vocabulary.check_arguments(arguments)
        return Dialogue(self._cached_turns(json.dumps(dict(arguments), default=str)), self._syntax, tools)

    def _turns(self, arguments: str) -> Turns:
        try:
            return Turns(Renderer(self._vocabulary, self.template, json.loads(arguments)), self.stop_ids)
        except UnusableTemplate as flaw:
            raise InputError(f"With chat_template_kwargs {arguments}, the chat template {flaw}.") from None

    def _choose(self, sources: Sequence[str], *, native: bool) -> tuple[str, Syntax, Turns]:
        """The first candidate that works. If every one raises, the template is broken and no fallback hides that."""
        failures: list[InputError] = []
        for source, syntaxes in _candidates(sources, native=native):
            template = templates.with_defaults(source, self._defaults)
            try:
                turns = Turns(Renderer(self._vocabulary, template, {}), self.stop_ids)
                for syntax in syntaxes:
                    if works(turns, syntax):
                        return template, syntax, turns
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


def _candidates(sources: Sequence[str], *, native: bool) -> Iterator[tuple[str, Sequence[Syntax]]]:
    """Templates and the syntaxes to try on each, the closest to what the model was trained on first."""
    if native:
        yield from ((source, NATIVE) for source in sources)
    for source in reversed(sources):
        for parts in (False, True):
            for system_role in ("system", "user"):
                yield templates.with_compact_tools(source, system_role=system_role, parts=parts), (COMPACT,)

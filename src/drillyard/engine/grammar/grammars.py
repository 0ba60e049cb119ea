"""From an episode's tools to the constraint on each of its turns."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import llguidance.hf
from llguidance import LLMatcher, LLParserLimits

from drillyard.core.episode import ToolSchema
from drillyard.core.errors import InputError, RunError
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.chat.schemas import Form, Schema, branches, forms, types_of
from drillyard.engine.grammar.layout import CallLayout
from drillyard.engine.grammar.matcher import Grammar, Matcher
from drillyard.engine.grammar.rules import Calls, json_rule, turn_grammar

# Rules about a call's arguments together, which lists of arguments cannot express.
_ACROSS_ARGUMENTS = {"not", "if", "dependentSchemas", "dependencies", "patternProperties", "propertyNames"}
_ACROSS_ARGUMENTS |= {"minProperties", "maxProperties"}

# Keeping calls out of plain replies takes the lexer more work than llguidance expects of a grammar.
_LIMITS = LLParserLimits(initial_lexer_fuel=10_000_000, step_lexer_fuel=2_000_000)


class Grammars:
    """Those of one model. `vocabulary` is the number of its logits. A tokenizer of no use raises `ValueError`."""

    def __init__(self, tokenizer: Any, chat: ChatFormat, vocabulary: int) -> None:
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), chat.end_id)
        added = tokenizer.added_tokens_decoder.items()
        self._special = {token.content: index for index, token in added if self._tokenizer.is_special_token(index)}
        self._compiled = lru_cache(maxsize=128)(self._compile)
        self._problem = lru_cache(maxsize=1024)(lambda rule: LLMatcher.validate_grammar(f"start: {rule}"))
        self._told: set[str] = set()

    def calls(self, tools: Sequence[ToolSchema]) -> Calls:
        """What the grammar can hold of the tools' schemas."""
        functions = (tool["function"] for tool in tools)
        return {f["name"]: self._forms(f["name"], f.get("parameters") or {}) for f in functions}

    def matcher(
        self, layout: CallLayout, calls: Calls, *, replies: bool, several: bool = True, json_reply: Schema | None = None
    ) -> Matcher:
        """For one turn. With `several` it may have more than one call.

        With `replies` it may be plain text instead, which with a `json_reply` is JSON that fits that schema.
        """
        if json_reply is not None and (problem := self._problem(json_rule(json_reply, lenient=False))):
            raise InputError(f"A reply cannot be held to this schema: {problem.splitlines()[0]:.200}")
        grammar = turn_grammar(layout, self._special, calls, replies=replies, several=several, json_reply=json_reply)
        return Matcher(self._compiled(grammar, layout))

    def _forms(self, tool: str, parameters: Schema) -> list[Form]:
        if unheld := sorted(_ACROSS_ARGUMENTS & {key for parts in branches(parameters) for p in parts for key in p}):
            self._leave_free(f"the arguments of {tool}", ", ".join(unheld))
        held = []
        for form in forms(parameters) or [Form(others={})]:
            arguments = [
                replace(a, schema=self._held(a.schema, f"the argument {a.name} of {tool}")) for a in form.arguments
            ]
            others = form.others and self._held(form.others, f"the other arguments of {tool}")
            held.append(Form(arguments=arguments, others=others))
        return held

    def _held(self, schema: Schema, what: str) -> Schema:
        """`schema`, if llguidance can express any of it, or else its types alone."""
        if not (problem := self._problem(json_rule(schema, lenient=False))):
            return schema
        self._leave_free(what, problem.splitlines()[0])
        simpler = (schema, {"type": sorted(types_of(schema))})
        return next((option for option in simpler if not self._problem(json_rule(option))), {})

    def _leave_free(self, what: str, why: str) -> None:
        if what not in self._told:
            self._told.add(what)
            warnings.warn(f"The grammar leaves {what} free of a rule that it cannot express: {why:.200}", stacklevel=1)

    def _compile(self, text: str, layout: CallLayout) -> Grammar:
        start = LLMatcher(self._tokenizer, text, log_level=0, limits=_LIMITS)
        if start.is_error():
            raise RunError(f"The tools give no grammar. Set grpo.grammar = false. {start.get_error():.200}")
        endings = filter(
            None,
            [
                layout.value_end,
                '"',
                layout.close,
                layout.no_arguments,
                layout.assign,
                "}",
                "]",
                "0",
                layout.after_calls,
            ],
        )
        spelled = [self._tokenizer.tokenize_str(ending, parse_special=True) for ending in endings]
        return Grammar(self._tokenizer, start, spelled)

"""From an episode's tools to the constraint on each of its turns."""

import json
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import llguidance.hf
from llguidance import LLMatcher

from drillyard.core.episode import ToolSchema
from drillyard.core.errors import RunError
from drillyard.core.schema import arguments_of
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.grammar.frame import Frame
from drillyard.engine.grammar.matcher import Grammar, Matcher
from drillyard.engine.grammar.rules import Argument, Calls, json_rule, turn_grammar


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
        return {f["name"]: self._arguments(f["name"], f.get("parameters") or {}) for f in functions}

    def matcher(self, frame: Frame, calls: Calls, *, replies: bool) -> Matcher:
        """For one turn. With `replies` it may be plain text."""
        return Matcher(self._compiled(turn_grammar(frame, self._special, calls, replies=replies), frame))

    def _arguments(self, tool: str, parameters: Mapping[str, Any]) -> list[Argument] | None:
        if parameters.get("additionalProperties") or parameters.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
            self._leave_free(f"the arguments of {tool}", "they are not a fixed list")
            return None
        shared = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
        arguments = []
        for name, schema in arguments_of(parameters).items():
            if "$ref" in json.dumps(schema):
                schema |= shared
            if problem := self._problem(json_rule(schema)):
                self._leave_free(f"the argument {name} of {tool}", problem.splitlines()[0])
                schema = {}
            arguments.append(Argument(name=name, schema=schema, required=name in parameters.get("required", ())))
        return arguments

    def _leave_free(self, what: str, why: str) -> None:
        if what not in self._told:
            self._told.add(what)
            warnings.warn(f"The grammar leaves {what} free: {why:.200}", stacklevel=1)

    def _compile(self, text: str, frame: Frame) -> Grammar:
        start = LLMatcher(self._tokenizer, text, log_level=0)
        if start.is_error():
            raise RunError(f"The tools give no grammar. Set grpo.grammar = false. {start.get_error():.200}")
        endings = filter(None, [frame.value_end, '"', frame.close, frame.no_arguments, "}", "]", "0"])
        spelled = [self._tokenizer.tokenize_str(ending, parse_special=True) for ending in endings]
        return Grammar(self._tokenizer, start, spelled)

"""One turn's grammar, in llguidance's dialect of Lark: a single call, or a plain reply where that is taken."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from drillyard.engine.chat.renderer import any_of
from drillyard.engine.chat.syntax import END_THINK, THINK
from drillyard.engine.chat.values import kinds
from drillyard.engine.grammar.frame import Frame

# The spacing that templates write. Left open, white space could fill the turn.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True, kw_only=True)
class Argument:
    """With `values`, only those may be written."""

    name: str
    schema: Mapping[str, Any]
    required: bool
    values: Sequence[Any] = ()


# A tool's arguments in order, by its name. None stands for any arguments.
Calls = Mapping[str, Sequence[Argument] | None]


def json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, **_SPACING})}"


def turn_grammar(frame: Frame, special: Mapping[str, int], calls: Calls, *, replies: bool) -> str:
    """`special` holds the ids of the tokens that no text can spell."""
    rules = _Rules(frame, special)
    options = [rules.call(name, arguments, after_text=replies) for name, arguments in calls.items()]
    if replies:
        options.append(f"TEXT {rules.literal(frame.trail)}")
    return "\n".join([f"start: {rules.lead()} ({' | '.join(options)})", f"TEXT: {_ANY_TEXT}", *rules.lines])


class _Rules:
    """Each method returns an expression, and adds to `lines` the rules that it refers to."""

    def __init__(self, frame: Frame, special: Mapping[str, int]) -> None:
        self._frame = frame
        self._special = special
        self._splitter = re.compile(f"({any_of(special).pattern})")
        self.lines: list[str] = []

    def literal(self, text: str) -> str:
        pieces = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._special[p]}]>" if p in self._special else _quoted(p) for p in pieces) or '""'

    def lead(self) -> str:
        """Reasoning is free. If the prompt has not opened it, it may be left out."""
        before, thinks, after = self._frame.lead.partition(END_THINK)
        if not thinks:
            return self.literal(before)
        thought = f"TEXT {self.literal(END_THINK)}" if END_THINK in self._special else self._until(END_THINK)
        before, opens, _ = before.partition(THINK)
        rest = f"{thought} {self.literal(after)}"
        return f"({self.literal(before + opens)} {rest})?" if opens else rest

    def call(self, name: str, arguments: Sequence[Argument] | None, *, after_text: bool) -> str:
        head = self._frame.before_name + name + self._frame.after_name
        rest = self._any_arguments() if arguments is None else self._arguments(arguments)
        if not after_text:
            return f"{self.literal(head)} {rest}"
        if self._splitter.match(head := head.lstrip()):
            return f"TEXT {self.literal(head)} {rest}"
        # Text turns into a call once a line begins like one.
        opened = self._rule(rf"/(?s:.*\n)?[ \t]*/ {_quoted(head)}", lazy=True)
        return f"{opened} {rest}"

    def _arguments(self, arguments: Sequence[Argument]) -> str:
        """From the last back: the rest of the call where no argument has been written yet, and where one has."""
        frame = self._frame
        first, later = self.literal(frame.no_arguments), self.literal(frame.close)
        for argument in reversed(arguments):
            rest = f"{self._value(argument)} {later}"
            first, later = (
                self._rule(
                    f"{self.literal(gap + argument.name + frame.assign)} {rest}"
                    + f" | {skip}" * (not argument.required)
                )
                for gap, skip in ((frame.first, first), (frame.between, later))
            )
        return first

    def _any_arguments(self) -> str:
        frame, literal = self._frame, self.literal
        pair = rf"/[\w.-]+/ {literal(frame.assign)} {self._value(Argument(name='', schema={}, required=True))}"
        some = f"{literal(frame.first)} {pair} ({literal(frame.between)} {pair})* {literal(frame.close)}"
        return self._rule(f"{literal(frame.no_arguments)} | {some}")

    def _value(self, argument: Argument) -> str:
        end, schema = self._frame.value_end, argument.schema
        if values := argument.values or (schema.get("enum") if end else None):
            texts = (v if end and isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
            return self._rule(" | ".join(_quoted(text + end) for text in texts))
        if end and "string" in (kinds(schema) or ["string"]):
            return self._until(end)
        return f"{self._rule(json_rule(schema))} {self.literal(end)}"

    def _until(self, end: str) -> str:
        return self._rule(f"{_ANY_TEXT} {_quoted(end)}", lazy=True)

    def _rule(self, body: str, *, lazy: bool = False) -> str:
        name = f"r{len(self.lines)}"
        self.lines.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

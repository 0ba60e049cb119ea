"""One turn's grammar, in llguidance's dialect of Lark: calls, or a plain reply where that is taken."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from drillyard.engine.chat.renderer import any_of
from drillyard.engine.chat.schemas import Argument, Form, Schema, branches, checker, types_in, values_in
from drillyard.engine.chat.syntax import END_THINK, THINK
from drillyard.engine.grammar.layout import CallLayout
from drillyard.engine.grammar.text import ANY_TEXT, bare_string, plain_reply

# The spacing that templates write. Left open, white space could fill the turn.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}

# The forms that a tool's arguments may take, by its name.
Calls = Mapping[str, Sequence[Form]]


def json_rule(schema: Schema, *, lenient: bool = True) -> str:
    """A `lenient` rule holds what llguidance can of the schema, where any other is refused."""
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING | {'lenient': lenient}})}"


def turn_grammar(
    layout: CallLayout,
    special: Mapping[str, int],
    calls: Calls,
    *,
    replies: bool,
    several: bool,
    json_reply: Schema | None,
) -> str:
    """`special` holds the ids of the tokens that no text can spell."""
    rules, free, options = _Rules(layout, special), replies and json_reply is None, []
    if calls:
        # A JSON reply may open with the same brace as a call, and the lexer has to read it alike in both.
        brace = "{" if json_reply is not None and layout.before_name.startswith("{") else ""
        if free:
            first = rules.call_after_text(calls)
        else:
            first = f"{rules.literal(brace)} {rules.call(layout.before_name.removeprefix(brace), calls)}"
        more = f"({rules.call(layout.before_next, calls)})*" if several else ""
        options.append(f"{first} {more} {rules.literal(layout.after_calls)}")
    if replies:
        options.append(
            f"{'TEXT' if json_reply is None else json_rule(json_reply)} {rules.literal(layout.reply_suffix)}"
        )
    start = f"start: {rules.turn_prefix()} ({' | '.join(options)})"
    return "\n".join([start, *(plain_reply(layout.shapes) if free else ()), *rules.definitions()])


class _Rules:
    """Each method returns an expression. `definitions` has the rules and terminals that those refer to."""

    def __init__(self, layout: CallLayout, special: Mapping[str, int]) -> None:
        self._layout = layout
        self._special = special
        self._splitter = re.compile(f"({any_of(special).pattern})")
        self._names: dict[tuple[str, str], str] = {}

    def definitions(self) -> list[str]:
        return [f"{name}{suffix}: {body}" for (suffix, body), name in self._names.items()]

    def literal(self, text: str) -> str:
        pieces = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._special[p]}]>" if p in self._special else _quoted(p) for p in pieces) or '""'

    def turn_prefix(self) -> str:
        """Reasoning is free. If the prompt has not opened it, it may be left out."""
        before, thinks, after = self._layout.turn_prefix.partition(END_THINK)
        if not thinks:
            return self.literal(before)
        thought = f"{ANY_TEXT} {self.literal(END_THINK)}"
        if END_THINK not in self._special:
            thought = self._define("r", thought, "[lazy]")
        before, opens, _ = before.partition(THINK)
        rest = f"{thought} {self.literal(after)}"
        return f"({self.literal(before + opens)} {rest})?" if opens else rest

    def call(self, before: str, calls: Calls) -> str:
        """The fixed text up to the arguments is one literal, so that it is forced in its usual tokens."""
        heads = ((self.literal(before + name + self._layout.after_name), forms) for name, forms in calls.items())
        return self._either(f"{head} {self._arguments(forms)}" for head, forms in heads)

    def call_after_text(self, calls: Calls) -> str:
        """Text turns into a call where one begins: at its tag, or if it has none, at the start of a line."""
        before = self._layout.before_name.lstrip()
        if self._splitter.match(before):
            return f"TEXT {self.call(before, calls)}"
        if before:
            return f"{self._terminal('TEXT' if before.startswith('<') else 'LINES', before)} {self.call('', calls)}"
        heads = ((self._terminal("LINES", name + self._layout.after_name), forms) for name, forms in calls.items())
        return self._either(f"{head} {self._arguments(forms)}" for head, forms in heads)

    def _arguments(self, forms: Sequence[Form]) -> str:
        """In the schema's order, or with the required ones first, which is the order that llama-server enforces."""
        return self._either(
            self._in_order(arguments, form)
            for form in forms
            for arguments in (form.arguments, sorted(form.arguments, key=lambda argument: not argument.required))
        )

    def _in_order(self, arguments: Sequence[Argument], form: Form) -> str:
        """From the last back: the rest of the call where no argument has been written yet, and where one has."""
        layout, literal = self._layout, self.literal
        first, later = literal(layout.no_arguments), literal(layout.close)
        if form.others is not None:
            taken = "".join(f" & ~{_quoted(argument.name)}" for argument in arguments)
            name = self._terminal(f"(/[A-Za-z0-9_][A-Za-z0-9_.-]*/{taken})", layout.assign)
            pair = f"{name} {self._value(form.others)}"
            later = self._either([f"({literal(layout.between)} {pair})* {later}"])
            first = self._either([f"{literal(layout.first)} {pair} {later}", first])
        for argument in reversed(arguments):
            name = _quoted(argument.name)[1:-1] if layout.assign.startswith('"') else argument.name
            rest = f"{self._value(argument.schema)} {later}"
            first, later = (
                self._either([f"{literal(gap + name + layout.assign)} {rest}", *[skip] * (not argument.required)])
                for gap, skip in ((layout.first, first), (layout.between, later))
            )
        return first

    def _value(self, schema: Schema) -> str:
        if self._layout.value_end:
            return self._either(list(self._bare_values(schema)) or self._bare_values({}))
        return self._either([json_rule(schema)])

    def _bare_values(self, schema: Schema) -> Iterator[str]:
        """Where a string has no quotes, and any other value is JSON."""
        end, fits = self._layout.value_end, checker(schema)
        for branch in branches(schema):
            types, listed = types_in(branch), values_in(branch)
            constants = [value for kind in sorted(types) for value in _CONSTANTS.get(kind, ())]
            for value in filter(fits, constants if listed is None else listed):
                yield self._constant(value)
                if value is None or isinstance(value, bool):  # Templates print these as Python does.
                    yield self._constant(str(value))
            if listed is not None:
                continue
            if "string" in types or not any("type" in part for part in branch):
                yield self._terminal(bare_string(branch), end)
            if others := sorted(types - {"string", *_CONSTANTS}):
                typed = {"allOf": [*branch, {"type": others}], "$defs": schema.get("$defs", {})}
                yield f"{self._either([json_rule(typed)])} {self.literal(end)}"

    def _constant(self, value: Any) -> str:
        end = self._layout.value_end
        return _quoted((value if end and isinstance(value, str) else json.dumps(value, ensure_ascii=False)) + end)

    def _either(self, options: Iterable[str]) -> str:
        return self._define("r", " | ".join(dict.fromkeys(options)))

    def _terminal(self, expression: str, end: str) -> str:
        """The lexer takes the longest match, so open-ended text must be in one terminal with what ends it."""
        return self._define("T", f"{expression} {_quoted(end)}")

    def _define(self, prefix: str, body: str, suffix: str = "") -> str:
        return self._names.setdefault((suffix, body), f"{prefix}{len(self._names)}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

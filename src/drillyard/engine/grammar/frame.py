"""The fixed text of a call, measured by having the template write some."""

import re
from dataclasses import dataclass
from itertools import takewhile

from drillyard.core.episode import Reply, ToolCall
from drillyard.engine.chat.dialogue import Dialogue

_NAME, _TEXT, _KEYS, _VALUE = "Zq7name", "Zq7text", ("Zq7a", "Zq7b"), 70707
_MARKS = re.compile("|".join([_NAME, *_KEYS, str(_VALUE)]))


@dataclass(frozen=True, kw_only=True)
class Frame:
    """A turn is `lead`, then a plain reply and `trail`, or else a call:

        before_name NAME after_name (no_arguments | first KEY assign VALUE (between KEY assign VALUE)* close)

    Where strings have no quotes, `value_end` follows every value. Elsewhere it is empty.
    """

    lead: str
    trail: str
    before_name: str
    after_name: str
    no_arguments: str
    first: str
    assign: str
    value_end: str
    between: str
    close: str


def measure(dialogue: Dialogue) -> Frame:
    def call(**arguments: object) -> str:
        return dialogue.spelled(Reply(calls=(ToolCall(name=_NAME, arguments=arguments),)))

    said, _, trail = dialogue.spelled(Reply(text=_TEXT)).partition(_TEXT)
    opening, first, assign, between, _, close = _MARKS.split(call(**dict.fromkeys(_KEYS, _VALUE)))
    no_arguments = call().partition(_NAME)[2]
    quoted = f'"{_TEXT}"' in call(key=_TEXT)
    lead, after_name = _common(said, opening), _common(first, no_arguments)
    value_end = "" if quoted else _common(between, close)
    return Frame(
        lead=lead,
        trail=trail.strip(),
        before_name=opening.removeprefix(lead),
        after_name=after_name,
        no_arguments=no_arguments.removeprefix(after_name),
        first=first.removeprefix(after_name),
        assign=assign,
        value_end=value_end,
        between=between.removeprefix(value_end),
        close=close.removeprefix(value_end),
    )


def _common(first: str, second: str) -> str:
    return first[: sum(takewhile(bool, map(str.__eq__, first, second)))]

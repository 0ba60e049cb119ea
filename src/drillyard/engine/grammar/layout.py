"""The fixed text around a tool call's name and arguments, measured by having the chat template write some calls."""

import re
from dataclasses import dataclass
from itertools import takewhile

from drillyard.core.call_shapes import Shapes
from drillyard.core.episode import Reply, ToolCall
from drillyard.engine.chat.dialogue import Dialogue

_NAME, _TEXT, _KEYS, _VALUE = "Zq7name", "Zq7text", ("Zq7a", "Zq7b"), 70707
_MARKS = re.compile("|".join([_NAME, *_KEYS, str(_VALUE)]))


@dataclass(frozen=True, kw_only=True)
class CallLayout:
    """A turn is `turn_prefix`, then a plain reply and `reply_suffix`, or else calls:

        before_name CALL (before_next CALL)* after_calls
        CALL: NAME after_name (no_arguments | first KEY assign VALUE (between KEY assign VALUE)* close)

    Where strings have no quotes, `value_end` follows every value. Elsewhere it is empty.
    A plain reply has none of the `shapes`.
    """

    turn_prefix: str
    reply_suffix: str
    shapes: Shapes
    before_name: str
    before_next: str
    after_calls: str
    after_name: str
    no_arguments: str
    first: str
    assign: str
    value_end: str
    between: str
    close: str


def measure_layout(dialogue: Dialogue) -> CallLayout:
    def call(times: int = 1, /, **arguments: object) -> str:
        return dialogue.spelled(Reply(calls=(ToolCall(name=_NAME, arguments=arguments),) * times))

    said, _, reply_suffix = dialogue.spelled(Reply(text=_TEXT)).partition(_TEXT)
    opening, first, assign, between, _, close = _MARKS.split(call(**dict.fromkeys(_KEYS, _VALUE)))
    _, onward, last = call(2).split(_NAME)
    no_arguments = _common(onward, last)
    after_calls = last.removeprefix(no_arguments)
    quoted = f'"{_TEXT}"' in call(key=_TEXT)
    turn_prefix, after_name = _common(said, opening), _common(first, no_arguments)
    value_end = "" if quoted else _common(between, close)
    return CallLayout(
        turn_prefix=turn_prefix,
        reply_suffix=reply_suffix.strip(),
        shapes=dialogue.shapes(),
        before_name=opening.removeprefix(turn_prefix),
        before_next=onward.removeprefix(no_arguments),
        after_calls=after_calls,
        after_name=after_name,
        no_arguments=no_arguments.removeprefix(after_name),
        first=first.removeprefix(after_name),
        assign=assign,
        value_end=value_end,
        between=between.removeprefix(value_end),
        close=close.removeprefix(value_end).removesuffix(after_calls),
    )


def _common(first: str, second: str) -> str:
    return first[: sum(takewhile(bool, map(str.__eq__, first, second)))]

"""Narrower grammars, which bring a first success within reach of a model that knows nothing of the task.

A turn may be held to a tool that the episode has not tried, and an argument to values that the episode has shown.
Ending the episode is put off while there are tools to try, or a lucky guess would be learned before the look-up.
"""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from random import Random
from typing import Any

from drillyard.core.episode import Episode, Message, Outcome, Reply, text_of
from drillyard.engine.chat.schemas import Argument, Form, branches, checker, types_of, values_in
from drillyard.engine.grammar.rules import Calls

# Chances for a turn: that it may not end the episode, and that it is held to an untried tool.
_PUT_OFF, _UNTRIED, _UNTRIED_BRANCH = 0.85, 0.5, 0.8
# That it may have several calls. An untrained model would seldom stop at one, and so act before it had seen a result.
_SEVERAL = 0.05
# For an argument: that it stays free, that it takes a field of its own name, and that its values are thinned out.
_FREE, _NAMED, _THINNED = 0.15, 0.6, 0.3
# Otherwise: that it takes any value shown, or else one of the task's that a result repeats. The rest take a new one.
_ANY, _REPEATED = 0.25, 0.5
_MOST_VALUES, _MOST_TEXT = 128, 4000
_VALUES = [
    re.compile(r"[#@]?\w(?:[\w@./:+-]{0,60}\w)?"),  # A word, an id or an address.
    re.compile(r"\b[A-Z]\w{0,20}(?: [A-Z]\w{0,20}){1,3}\b"),  # A name.
    re.compile(r'"([^"\n]{1,40})"'),
    re.compile(r"(?:^|: )([^\n:]{1,40}?)\.?$", re.MULTILINE),  # A short line, or a field's value.
]
_NUMBER = re.compile(r"(?:(?<!\w)-)?\d{1,18}(?:\.\d{1,9})?")


class Endings:
    """`lead` counts, for each tool, how many more of its calls ended an episode than did not."""

    def __init__(self, lead: Mapping[str, int] = {}) -> None:
        self.lead = dict(lead)

    def see(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            for turn in episode.turns:
                ended = turn is episode.turns[-1] and episode.outcome == Outcome.FINISHED
                for call in turn.reply.calls:
                    self.lead[call.name] = self.lead.get(call.name, 0) + (1 if ended else -1)

    def final_tools(self) -> frozenset[str]:
        return frozenset(name for name, lead in self.lead.items() if lead > 0)


class Explorer:
    """One episode's. The `final` tools are known to end it."""

    def __init__(self, calls: Calls, final: Set[str], seed: int) -> None:
        self._final = final
        self._calls = calls
        self._rng = Random(seed)
        self._shown: list[str] = []  # The opening, and then what answered each turn.
        self._passed: list[Any] = []
        self._tried: set[str] = set()

    def see(self, last: Reply | None, heard: Sequence[Message]) -> None:
        for call in last.calls if last else ():
            self._tried.add(call.name)
            self._passed += call.arguments.values() if isinstance(call.arguments, Mapping) else ()
        self._shown.append(_newest_first([text_of(message)[-_MOST_TEXT:] for message in heard]))

    def narrow(self, *, replies: bool, branching: bool = False) -> tuple[Calls, bool]:
        """The calls open to the next turn, and whether a plain reply is.

        When `branching` from a good episode, a tool is tried more often the more arguments it has to get right.
        """
        rng, names = self._rng, list(self._calls)
        if set(names) - self._tried - self._final and rng.random() < _PUT_OFF:
            names, replies = [name for name in names if name not in self._final], False
        untried = [name for name in names if name not in self._tried]
        if untried and rng.random() < (_UNTRIED_BRANCH if branching else _UNTRIED):
            if branching:
                untried = [name for name in untried for _ in range(1 + 2 * len(self._calls[name][0].arguments))]
            names, replies = [rng.choice(untried)], False
        return {name: list(map(self._grounded, self._calls[name])) for name in names}, replies

    def several(self) -> bool:
        """Whether the next turn may have more than one call."""
        return self._rng.random() < _SEVERAL

    def _grounded(self, form: Form) -> Form:
        return replace(form, arguments=list(map(self._ground, form.arguments)))

    def _ground(self, argument: Argument) -> Argument:
        rng = self._rng
        if rng.random() < _FREE:
            return argument
        values = self._named(argument) if rng.random() < _NAMED else []
        if not values and rng.random() >= _ANY:
            values = (self._repeated(argument) if rng.random() < _REPEATED else []) or self._new(argument)
        values = (values or _candidates(argument, self._shown))[:_MOST_VALUES]
        if values and rng.random() < _THINNED:  # So that the model's favourite does not crowd out the rest.
            values = rng.sample(values, -(-len(values) // 3))
        return replace(argument, values=values)

    def _named(self, argument: Argument) -> list[Any]:
        """The values that follow the argument's name in a result, as in `owner: ada`."""
        field = re.compile(rf"\b{re.escape(argument.name)}[\"':= ]+([^,;\"'\n]+)", re.IGNORECASE)
        fields = field.findall(_newest_first(self._shown[1:]))
        return list(dict.fromkeys(value for text in fields for value in _candidates(argument, [text])))

    def _repeated(self, argument: Argument) -> list[Any]:
        """A result that only echoes a call's argument does not count."""
        results = _candidates(argument, self._shown[1:])
        return [v for v in _candidates(argument, self._shown[:1]) if v in results and v not in self._passed]

    def _new(self, argument: Argument) -> list[Any]:
        old = _candidates(argument, self._shown[:-1])
        return [value for value in _candidates(argument, self._shown[-1:]) if value not in old]


def _newest_first(texts: Sequence[str]) -> str:
    return "\n".join(reversed(texts))[:_MOST_TEXT]


def _candidates(argument: Argument, texts: Sequence[str]) -> list[Any]:
    """The values that the argument's schema lists, or else those in `texts`, as far as they fit it."""
    listed = [value for branch in branches(argument.schema) for value in values_in(branch) or ()]
    return list(filter(checker(argument.schema), listed or _shown(types_of(argument.schema), _newest_first(texts))))


def _shown(types: Set[str], text: str) -> list[Any]:
    if "string" in types:
        found = (value.strip() for pattern in _VALUES for value in pattern.findall(text))
        return list(dict.fromkeys(value for value in found if value and value.isprintable()))
    if "integer" in types or "number" in types:
        numbers = (float(n) if "." in n else int(n) for n in _NUMBER.findall(text))
        return list(dict.fromkeys(n for n in numbers if "number" in types or isinstance(n, int)))
    return [True, False] if "boolean" in types else []

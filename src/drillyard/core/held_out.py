"""Holding out a share of the user's data, where none is given for evaluation."""

from collections.abc import Iterable, Sequence

from drillyard.core.seeds import derive

_SHARE = 0.1
_MOST = 1000


def held_out_count(total: int) -> int:
    return min(max(1, round(_SHARE * total)), _MOST)


def choose_held_out(names: Iterable[str], seed: int) -> set[str]:
    """A share of the distinct `names`, whatever their order."""
    distinct = sorted(set(names), key=lambda name: derive(seed, "held out", name))
    return set(distinct[: held_out_count(len(distinct))])


def conversation_names(lines: Sequence[Sequence[str]], names: Sequence[str]) -> list[str]:
    """For each line of a log, the one of `names` that belongs to the longest line which continues it.

    A log of requests has a line for each turn, which repeats the turns before it. Those lines are one conversation.
    A line is given as its turns, each by a hash of all that was said up to there.
    """
    longest: dict[str, str] = {}
    for turns, name in sorted(zip(lines, names, strict=True), key=lambda line: (len(line[0]), line[1])):
        longest |= dict.fromkeys(turns, name)
    return [longest[turns[-1]] for turns in lines]

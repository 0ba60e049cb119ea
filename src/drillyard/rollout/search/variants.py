"""Plans that leave a choice to each task: which option a look-up takes, or in which order it takes its values."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice, product
from math import inf
from typing import Any

from drillyard.core.episode import Episode, Task, text_of
from drillyard.rollout.search.arguments import Schema, options_in
from drillyard.rollout.search.places import Shown, as_number
from drillyard.rollout.search.plans import Copy, Plan, Step, fields_of, steps_of
from drillyard.rollout.search.text import rows_of
from drillyard.rollout.search.trials import Trials

_MOST_VARIANTS = 24


def variants(plan: Plan, episode: Episode) -> list[Plan]:
    """`plan`, which was made from `episode`, with each other choice for the last call that a later one copies from."""
    for at, own in reversed(list(enumerate(steps_of(episode)))):
        if own.tool and (later := _bound(plan[at + 1 :], own.tool)):
            choices = list(islice(_choices(plan[at].arguments, fields_of(own, episode)), _MOST_VARIANTS))
            if len(choices) > 1:
                return [[*plan[:at], Step(own.tool, choice), *later] for choice in choices]
    return [plan]


def successes(trials: Trials, plans: Sequence[Plan], tasks: Sequence[Task]) -> dict[Task, Episode]:
    """Each task's success by the first of `plans` that has one.

    A choice has to work through its result. If the later calls were the same when another choice failed, then only the
    reward told the two apart, and the success is a guess.
    """
    found, failed = dict[Task, Episode](), {task: list[Plan]() for task in tasks}
    later = next((at + 1 for at, step in enumerate(plans[0]) if any(plan[at] != step for plan in plans)), 0)
    for plan in plans:
        for episode in trials.play([(task, plan) for task in failed]) if failed else ():
            if not trials.succeeded(episode):
                failed[episode.task].append(steps_of(episode)[later:])
            elif steps_of(episode)[later:] not in failed.pop(episode.task):
                found[episode.task] = episode
    return found


def in_shown_order(trials: Trials, found: Mapping[Task, Episode]) -> dict[Task, Episode]:
    """Where a call succeeds with its numbers either way round, it takes them as they were shown, which is easier."""
    plays = [(task, plan) for task, episode in found.items() for plan in islice(_reordered(episode), 1)]
    played = trials.play(plays) if plays else ()
    return {**found} | {
        new.task: new for new in played if trials.succeeded(new) and _told(new) == _told(found[new.task])
    }


def _told(episode: Episode) -> list[str]:
    return [text_of(message) for turn in episode.turns for message in turn.results]


def _bound(steps: Plan, tool: str) -> Plan:
    """What `steps` copy by way of `tool`'s result, they now copy in no other way. Empty if there is no such thing."""
    bound, is_read = [], False
    for step in steps:
        arguments = dict(step.arguments)
        for name, value in step.arguments.items():
            places = value.places if isinstance(value, Copy) else ()
            if by_tool := tuple(p for p in places if tool in (p.origin[0], p.like and p.like[0])):
                arguments[name], is_read = Copy(by_tool), True
        bound.append(Step(step.tool, arguments))
    return bound if is_read else []


def _reordered(episode: Episode) -> Iterator[Plan]:
    """The episode's steps, with two numbers of one call exchanged into the order in which they were last shown."""
    steps = steps_of(episode)
    for at, step in enumerate(steps):
        for first, second in _alike(fields_of(step, episode)):
            if all(isinstance(step.arguments[name], int | float) for name in (first, second)):
                texts = (text for _, text in Shown.before(episode, at, frozenset()).messages)
                numbers = (as_number(word) for text in texts for row in rows_of(text) for word in row.words)
                last = {number: position for position, number in enumerate(numbers)}
                if last.get(step.arguments[second], inf) < last.get(step.arguments[first], -inf):
                    yield [*steps[:at], Step(step.tool, _swapped(step.arguments, first, second)), *steps[at + 1 :]]


def _choices(arguments: Mapping[str, Any], fields: Mapping[str, Schema]) -> Iterator[dict[str, Any]]:
    """An option that is copied is tried before those of the schema, since the episode names it."""
    copied = {name: field for name, field in fields.items() if isinstance(arguments[name], Copy)}
    orders = [dict(arguments), *(_swapped(arguments, *pair) for pair in _alike(copied))]
    options = {
        name: [arguments[name], *(option for option in options_in(field) if option != arguments[name])]
        for name, field in fields.items()
        if options_in(field)
    }
    for chosen in product(*options.values()):
        yield from (order | dict(zip(options, chosen, strict=True)) for order in orders)


def _alike(fields: Mapping[str, Schema]) -> list[tuple[str, str]]:
    """The pairs of parameters that could take each other's values."""
    types = {name: field.get("type") for name, field in fields.items() if not options_in(field)}
    return [(first, second) for first, second in combinations(types, 2) if types[first] == types[second]]


def _swapped(arguments: Mapping[str, Any], first: str, second: str) -> dict[str, Any]:
    return {**arguments, first: arguments[second], second: arguments[first]}

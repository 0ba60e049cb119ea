"""The scripted players of `ops`."""

from dataclasses import replace
from random import Random
from typing import Any

from drillyard.envs.base import Script
from drillyard.envs.ops import words
from drillyard.envs.ops.records import Goal, Scenario

SKIPS_RUNBOOK = 1 / 3
FORGETS_CHANNEL = 1 / 6


def oracle(scenario: Scenario) -> Script:
    """Looks up every fact before using it, so that a model can learn from its episodes."""
    return _play(scenario, scenario.goal, reads=True, tells=True)


def par(scenario: Scenario) -> int:
    """The number of actions that the oracle takes."""
    return 4 + (scenario.goal.kind == "incident") + scenario.in_tracker


def novice(scenario: Scenario, rng: Random) -> Script:
    reads, tells = rng.random() >= SKIPS_RUNBOOK, rng.random() >= FORGETS_CHANNEL
    return _play(scenario, scenario.goal if reads else _guess(scenario, rng), reads=reads, tells=tells)


def random(scenario: Scenario, rng: Random) -> Script:
    """Any tool, with arguments of the right sort."""
    while True:
        guess = _guess(scenario, rng)
        service = rng.choice(list(scenario.commits))
        commit = rng.choice(scenario.commits[service]).id
        calls: list[tuple[str, dict[str, Any]]] = [
            ("read_runbook", {}),
            ("list_channels", {}),
            ("list_tickets", {}),
            ("list_commits", {"service": service}),
            ("create_ticket", _ticket(replace(guess, service=service))),
            ("post_message", {"channel": rng.choice(scenario.channels), "text": f"See {commit}"}),
            ("page", {"person": guess.person, "commit": commit}),
            ("finish", {}),
        ]
        yield rng.choice(calls)


def _play(scenario: Scenario, belief: Goal, *, reads: bool, tells: bool) -> Script:
    if reads:
        yield "read_runbook", {}
    if scenario.in_tracker:
        yield "list_tickets", {}
    if belief.kind == "triage":
        created = yield "create_ticket", _ticket(belief)
        text = f"Filed {created.split()[-1]}"
    else:
        yield "list_commits", {"service": belief.service}
        if belief.kind == "incident":
            yield "page", {"person": belief.person, "commit": belief.commits[0]}
            text = f"Suspect {belief.commits[0]}"
        else:
            text = f"{belief.heading} {belief.service}: {', '.join(belief.commits)}"
    if tells:
        yield "post_message", {"channel": belief.channel, "text": text}
    yield "finish", {}


def _ticket(belief: Goal) -> dict[str, Any]:
    return {"service": belief.service, "label": belief.label, "priority": belief.priority, "owner": belief.person}


def _guess(scenario: Scenario, rng: Random) -> Goal:
    """The goal, with all that only the runbook could settle drawn at random."""
    goal = scenario.goal
    return replace(
        goal,
        channel=f"#{rng.choice(words.CHANNEL_STEMS)}-{rng.choice(words.CHANNEL_ENDINGS)}",
        person=rng.choice(words.PEOPLE),
        label=rng.choice(words.LABELS),
        priority=rng.choice(words.PRIORITIES),
        heading=rng.choice(words.HEADINGS),
        commits=tuple(commit.id for commit in rng.sample(scenario.commits[goal.service], len(goal.commits))),
    )

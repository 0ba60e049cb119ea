"""From a seed to a task: the brief, everything the tools can show, and the right answer."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from drillyard.core.seeds import derive
from drillyard.envs.ops import words
from drillyard.envs.ops.history import histories, outage, release_notes
from drillyard.envs.ops.organisation import channel_families, organisation
from drillyard.envs.ops.records import Goal, Scenario, Ticket, clock, ticket_after

KINDS = ("triage", "incident", "release")
KINDS_AT = {"easy": ("triage",), "medium": KINDS, "hard": KINDS}


def scenario(seed: int, difficulty: str, kind: str) -> Scenario:
    """`kind` is one of `KINDS_AT[difficulty]`."""
    rng = Random(derive("ops", seed, difficulty, kind))
    return _easy(rng) if difficulty == "easy" else _full(rng, kind, traps=difficulty == "hard")


def _easy(rng: Random) -> Scenario:
    """The whole answer is on one of the runbook's three lines."""
    families = channel_families(rng, 3)
    columns = [rng.sample(pool, 3) for pool in (words.SERVICES, words.LABELS, words.PRIORITIES, words.PEOPLE)]
    rows = [
        Goal(kind="triage", service=service, label=label, priority=priority, person=person, channel=family[0])
        for service, label, priority, person, family in zip(*columns, families, strict=True)
    ]
    goal = rng.choice(rows)
    return Scenario(
        brief=f"Triage this bug in {goal.service}: {_complaint(rng)}.",
        runbook="\n".join(
            f"{row.service}: label {row.label}, priority {row.priority}, owner {row.person}, channel {row.channel}"
            for row in rows
        ),
        channels=tuple(sorted(name for family in families for name in family)),
        tickets=_backlog(rng, columns[0]),
        commits=histories(rng, sorted(columns[0]), words.PUBLIC_TYPES, traps=False),
        goal=goal,
    )


def _full(rng: Random, kind: str, *, traps: bool) -> Scenario:
    org = organisation(rng, traps=traps)
    services = sorted(org.owners)
    commits = histories(rng, services, org.public_types, traps=traps)
    tickets = _backlog(rng, services)
    service = rng.choice(services)
    goal = Goal(kind=kind, service=service, channel=org.current(org.owners[service].channel))
    in_tracker = traps and kind == "incident"
    if kind == "triage":
        symptom, impact = rng.choice(list(words.SYMPTOMS)), rng.choice(words.IMPACTS)
        brief = f"Triage this bug in {service}: {rng.choice(words.SYMPTOMS[symptom])}. It affects {impact}."
        goal = replace(goal, person=org.on_call(service), label=org.labels[symptom], priority=org.priorities[impact])
    elif kind == "incident":
        minute, culprit = outage(rng, commits[service])
        brief = f"Route this incident in {service}: alert at {clock(minute)}."
        goal = replace(goal, person=org.on_call(service), commits=(culprit,))
        if in_tracker:
            tickets += (Ticket(id=ticket_after(tickets[-1]), service=service, title=f"alert at {clock(minute)}"),)
            brief = f"Route the incident in ticket {tickets[-1].id}."
    else:
        brief = f"Publish the release notes for {service}."
        notes = release_notes(commits[service], org.public_types)
        goal = replace(goal, channel=org.current(org.release_channel), heading=org.heading, commits=notes)
    return Scenario(
        brief=brief,
        runbook=org.runbook(),
        channels=org.channels,
        tickets=tickets,
        commits=commits,
        goal=goal,
        in_tracker=in_tracker,
    )


def _complaint(rng: Random) -> str:
    return rng.choice(rng.choice(list(words.SYMPTOMS.values())))


def _backlog(rng: Random, services: Sequence[str]) -> tuple[Ticket, ...]:
    """Old tickets have no label, priority or owner, which would give the conventions away."""
    first = rng.randrange(10, 90)
    return tuple(
        Ticket(id=f"T-{number}", service=rng.choice(services), title=f"tidy the {part}")
        for number, part in enumerate(rng.sample(words.PARTS, 3), first)
    )

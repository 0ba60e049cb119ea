"""The reward, read from the final state of the tracker, the chat and the pager."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from drillyard.core.errors import InputError, suggest
from drillyard.envs.ops.records import Goal, Page, Scenario, Ticket, Work, plain

WEIGHTS = {"outcome": 0.45, "channels": 0.15, "well_formed": 0.15, "runbook": 0.15, "efficiency": 0.10}


@dataclass(frozen=True, kw_only=True)
class Grade:
    """`parts` has the keys of `WEIGHTS`, each from 0 to 1 and not yet weighted."""

    parts: Mapping[str, float]
    solved: bool


def read_weights(given: object) -> dict[str, float]:
    """The defaults, with those in `given` replaced."""
    if not isinstance(given, Mapping):
        raise InputError(f"weights must map reward parts ({', '.join(WEIGHTS)}) to numbers, not {given!r:.60}.")
    for name, weight in given.items():
        if name not in WEIGHTS:
            raise InputError(f"Unknown reward part {name!r} in weights. {suggest(str(name), WEIGHTS)}")
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise InputError(f"weights.{name} must be a number, 0 or more, not {weight!r:.60}.")
    weights = {name: float(given.get(name, default)) for name, default in WEIGHTS.items()}
    if not any(weights.values()):
        raise InputError("weights are all 0, so every episode would score the same. Raise at least one.")
    return weights


def grade(scenario: Scenario, work: Work, *, par: int) -> Grade:
    """`par` is the number of actions that the oracle takes."""
    if not work.begun:
        return Grade(parts=dict.fromkeys(WEIGHTS, 0.0), solved=False)
    goal = scenario.goal
    wanted = set(goal.commits)
    checks: list[bool] = []
    strays = len(work.tickets) + len(work.pages)
    if goal.kind == "triage":
        ticket = max(work.tickets, key=lambda ticket: sum(_ticket_checks(goal, ticket)), default=None)
        wanted = {plain(ticket.id)} if ticket else set()
        checks += _ticket_checks(goal, ticket)
        strays -= ticket is not None
    elif goal.kind == "incident":
        checks += max((_page_checks(goal, page) for page in work.pages), key=sum, default=[False, False])
        strays -= any(plain(page.person) == goal.person for page in work.pages)

    # Without the cap on ids, a message that lists them all would always hold the right one.
    texts = [post.text for post in work.posts if plain(post.channel) == plain(goal.channel)]
    texts = [text for text in texts if len(_cited(scenario, text)) <= 2 * max(len(wanted), 1)]
    checks += max((_post_checks(scenario, wanted, text) for text in texts or [""]), key=sum)
    strays += len(work.posts) - bool(texts)

    outcome = sum(checks) / len(checks) / (1 + strays)
    told = any(wanted & _cited(scenario, text) for text in texts)
    parts = {
        "outcome": outcome,
        "channels": float(told and len(work.posts) == 1),
        "well_formed": 1 - work.malformed / work.actions,
        "runbook": float(work.read_first),
        "efficiency": outcome * min(1.0, par / work.actions) if work.finished else 0.0,
    }
    return Grade(parts=parts, solved=all(checks) and not strays)


def _ticket_checks(goal: Goal, ticket: Ticket | None) -> list[bool]:
    """The service earns nothing by itself, since the brief gives it."""
    if ticket is None or plain(ticket.service) != goal.service:
        return [False] * 3
    pairs = ((ticket.label, goal.label), (ticket.priority, goal.priority), (ticket.owner, goal.person))
    return [plain(given) == plain(right) for given, right in pairs]


def _page_checks(goal: Goal, page: Page) -> list[bool]:
    return [plain(page.person) == goal.person, plain(page.commit) in goal.commits]


def _post_checks(scenario: Scenario, wanted: set[str], text: str) -> list[bool]:
    cited = _cited(scenario, text)
    complete = bool(wanted) and wanted <= cited
    if scenario.goal.kind != "release":
        return [complete]
    headed = re.findall(r"[^\W_]+", text.casefold())[:1] == [plain(scenario.goal.heading)]
    return [headed, complete, bool(cited) and cited <= wanted]


def _cited(scenario: Scenario, text: str) -> set[str]:
    """The ids in a message, of the sort that the task is about."""
    text = text.casefold()
    if scenario.goal.kind == "triage":
        return set(re.findall(r"(?<![a-z0-9])t-[0-9]+", text))
    return {commit.id for history in scenario.commits.values() for commit in history if commit.id in text}

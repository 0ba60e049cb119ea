"""The `ops` environment: its options, tasks and tools."""

from collections.abc import Mapping, Sequence
from random import Random

from drillyard.core.episode import Split, Task
from drillyard.core.errors import InputError
from drillyard.envs.base import Env, Script
from drillyard.envs.ops import players
from drillyard.envs.ops.grading import grade, read_weights
from drillyard.envs.ops.records import Page, Post, Ticket, Work, plain, ticket_after
from drillyard.envs.ops.scenarios import KINDS, KINDS_AT, scenario
from drillyard.envs.options import choices
from drillyard.envs.tools import tool

MAX_ACTIONS = 15

_SEEDS = {"train": range(4_500), "eval": range(1_000_000, 1_000_450)}


class Ops(Env):
    """Triage a bug, route an incident or publish release notes, as a new organisation's runbook says to."""

    system = "Follow the runbook. Post the ticket or commit id, then finish."
    max_turns = MAX_ACTIONS

    def __init__(
        self,
        difficulty: str | Sequence[str] = "easy",
        kind: str | Sequence[str] = "all",
        weights: Mapping[str, float] | None = None,
    ) -> None:
        self._weights = read_weights({} if weights is None else weights)
        self._kinds = choices("kind", kind, KINDS)
        levels = choices("difficulty", difficulty, tuple(KINDS_AT))
        self._levels = [level for level in levels if any(name in self._kinds for name in KINDS_AT[level])]
        if not self._levels:
            raise InputError(
                f"Difficulty easy has only triage tasks, and kind is {kind!r}. Set difficulty to medium or hard."
            )

    def tasks(self, split: Split) -> Sequence[Task]:
        variants = ((seed, *self._variant(seed)) for seed in _SEEDS[split])
        return [
            Task(id=f"{level}-{kind}-{seed}", seed=seed, split=split, difficulty=level, data={"kind": kind})
            for seed, level, kind in variants
        ]

    def reset(self, task: Task) -> str:
        """A task that leaves out its difficulty or kind gets the one that the options give its seed."""
        level, kind = self._variant(task.seed, task.difficulty)
        kind = task.data.get("kind", kind)
        if kind not in KINDS_AT.get(level, ()):
            raise InputError(f"Task {task.id} asks for kind {kind!r} at difficulty {level!r}, which ops does not have.")
        self.scenario = scenario(task.seed, level, kind)
        self.work = Work()
        self.done = self.solved = False
        return self.scenario.brief

    @tool
    def read_runbook(self) -> str:
        """Read the team's conventions."""
        self._spend()
        self.work.read_first |= not self.work.begun
        return self.scenario.runbook

    @tool
    def list_channels(self) -> str:
        """List the chat channels."""
        self._spend()
        return " ".join(self.scenario.channels)

    @tool
    def list_tickets(self) -> str:
        """List the open tickets."""
        self._spend()
        return "\n".join(f"{ticket.id} {ticket.service}: {ticket.title or 'untitled'}" for ticket in self._tickets())

    @tool
    def list_commits(self, service: str) -> str:
        """List a service's commits."""
        self._spend()
        if plain(service) not in self.scenario.commits:
            return "Error: no such service"
        return "\n".join(commit.line() for commit in self.scenario.commits[plain(service)])

    @tool
    def create_ticket(self, service: str, label: str, priority: str, owner: str, title: str = "") -> str:
        """File a bug ticket."""
        self._spend()
        new = ticket_after(self._tickets()[-1])
        self.work.tickets.append(
            Ticket(id=new, service=service, label=label, priority=priority, owner=owner, title=title)
        )
        return f"Created {new}"

    @tool
    def post_message(self, channel: str, text: str) -> str:
        """Post in a channel."""
        self._spend()
        self.work.posts.append(Post(channel=channel, text=text))
        return "Posted" if f"#{plain(channel)}" in self.scenario.channels else "Error: no such channel"

    @tool
    def page(self, person: str, commit: str) -> str:
        """Page someone about a commit."""
        self._spend()
        self.work.pages.append(Page(person=person, commit=commit))
        return "Paged"

    @tool
    def finish(self) -> str:
        """End the task."""
        self._spend()
        self.work.finished = self.done = True
        return "Done"

    def malformed(self, error: str) -> None:
        self._spend()
        self.work.malformed += 1

    def reward(self) -> dict[str, float]:
        result = grade(self.scenario, self.work, par=players.par(self.scenario))
        self.solved = result.solved
        return {name: weight * result.parts[name] for name, weight in self._weights.items()}

    def oracle(self) -> Script:
        return players.oracle(self.scenario)

    def novice(self, rng: Random) -> Script:
        return players.novice(self.scenario, rng)

    def random(self, rng: Random) -> Script:
        return players.random(self.scenario, rng)

    def _variant(self, seed: int, level: str = "") -> tuple[str, str]:
        """Consecutive seeds go round the difficulties, and round the kinds within each."""
        lap, place = divmod(seed, len(self._levels))
        level = level or self._levels[place]
        kinds = [kind for kind in self._kinds if kind in KINDS_AT.get(level, ())] or ["triage"]
        return level, kinds[lap % len(kinds)]

    def _tickets(self) -> list[Ticket]:
        return [*self.scenario.tickets, *self.work.tickets]

    def _spend(self) -> None:
        """The limit is on actions as well as turns, because one turn may hold many calls."""
        self.work.actions += 1
        if self.work.actions >= MAX_ACTIONS:
            self.done = True

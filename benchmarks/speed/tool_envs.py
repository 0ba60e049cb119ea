"""The environments of the workloads that call tools, as TRL takes them, and demonstrations of each.

A reply ends an episode, because that is how TRL's loop ends. The tools have no return types: TRL would add those to
their schemas, and so have longer prompts than Drillyard.
"""

from functools import cache, partial
from random import Random
from typing import Any

from drillyard.core.episode import Task
from drillyard.envs.ops.env import Ops
from drillyard.envs.sql.env import Sql
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy

MAX_TURNS = 6
Conversation = list[dict[str, Any]]

_NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Imre", "Jonas", "Kofi", "Lena"]
_DONE = {"role": "assistant", "content": "Done."}
# Demonstrations are of tasks from here on, and timed steps of those before.
_FIRST_SHOWN = 1000


class Triage:
    """Easy `ops`, with all its tools but `finish`."""

    max_turns = MAX_TURNS

    def reset(self, seed: int, **_: Any) -> str:
        self._ops = Ops()
        return self._ops.reset(Task(id=str(seed), seed=seed))

    def read_runbook(self):
        """Read the team's conventions."""
        return self._ops.read_runbook()

    def list_channels(self):
        """List the chat channels."""
        return self._ops.list_channels()

    def list_tickets(self):
        """List the open tickets."""
        return self._ops.list_tickets()

    def list_commits(self, service: str):
        """List a service's commits.

        Args:
            service: The service.
        """
        return self._ops.list_commits(str(service))

    def page(self, person: str, commit: str):
        """Page someone about a commit.

        Args:
            person: The person.
            commit: The commit.
        """
        return self._ops.page(str(person), str(commit))

    def create_ticket(self, service: str, label: str, priority: str, owner: str):
        """File a bug ticket.

        Args:
            service: The service.
            label: The label.
            priority: The priority.
            owner: The owner.
        """
        return self._ops.create_ticket(str(service), str(label), str(priority), str(owner))

    def post_message(self, channel: str, text: str):
        """Post in a channel.

        Args:
            channel: The channel.
            text: The message.
        """
        return self._ops.post_message(str(channel), str(text))

    def _score(self) -> float:
        self._ops.finish()
        return sum(self._ops.reward().values())


class Switchboard:
    """Two short tools, so that schemas are not most of an episode."""

    max_turns = MAX_TURNS

    def reset(self, seed: int, **_: Any) -> str:
        rng, self._dialled = Random(seed), None
        self._numbers, self._wanted = {name: rng.randrange(1000, 10000) for name in _NAMES}, rng.choice(_NAMES)
        return f"Call {self._wanted}."

    def find(self, name: str):
        """Find a number.

        Args:
            name: Whose.
        """
        return str(self._numbers.get(str(name), "Unknown."))

    def dial(self, number: int):
        """Dial.

        Args:
            number: Which.
        """
        self._dialled = number
        return "Ringing."

    def _score(self) -> float:
        return float(self._dialled == self._numbers[self._wanted])


class Spider:
    """`sql` on Spider's training questions."""

    max_turns = MAX_TURNS

    def reset(self, seed: int, data: str, **_: Any) -> str:
        self._sql = _sql(data)()
        return self._sql.reset(_questions(data)[seed])

    def describe(self, table: str):
        """List a table's columns.

        Args:
            table: Its name.
        """
        return self._sql.describe(str(table))

    def query(self, sql: str):
        """Run one SELECT.

        Args:
            sql: The query.
        """
        return self._sql.query(str(sql))

    def answer(self, value: str):
        """Give the final answer.

        Args:
            value: A value, a list or rows.
        """
        return self._sql.answer(value)

    def _score(self) -> float:
        return sum(self._sql.reward().values())


def score(environments: list[Any], **_: Any) -> list[float]:
    return [environment._score() for environment in environments]


def _row(system: str, number: int) -> dict[str, Any]:
    return {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": ""}], "seed": number}


triage_row = partial(_row, Ops.system)
switchboard_row = partial(_row, "You work a switchboard.")


def spider_row(data: str, number: int) -> dict[str, Any]:
    return _row(_sql(data)().system, number) | {"data": data}


def triage_demonstrations(count: int) -> list[Conversation]:
    plays = [(task, task.seed) for task in Ops().tasks("train")[_FIRST_SHOWN : _FIRST_SHOWN + count]]
    # The last two messages are the call of `finish` and its result.
    return [[*e.messages()[:-2], _DONE] for e in Rollout(make_env=Ops, policy=ScriptedPolicy("novice")).episodes(plays)]


def switchboard_demonstrations(count: int) -> list[Conversation]:
    """One time in three the first look-up is of someone else."""
    shown = []
    for seed in range(_FIRST_SHOWN, _FIRST_SHOWN + count):
        env, rng = Switchboard(), Random(-seed)
        messages = [switchboard_row(seed)["prompt"][0], {"role": "user", "content": env.reset(seed)}]
        names = [rng.choice(_NAMES)] * (rng.random() < 1 / 3) + [env._wanted]
        for tool, arguments in [
            *(("find", {"name": n}) for n in names),
            ("dial", {"number": env._numbers[env._wanted]}),
        ]:
            call = {"type": "function", "function": {"name": tool, "arguments": arguments}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "name": tool, "content": getattr(env, tool)(**arguments)})
        shown.append([*messages, _DONE])
    return shown


def spider_demonstrations(data: str, count: int) -> list[Conversation]:
    plays = [(task, task.seed) for task in _questions(data)[_FIRST_SHOWN : _FIRST_SHOWN + count]]
    return [
        [*e.messages(), _DONE] for e in Rollout(make_env=_sql(data), policy=ScriptedPolicy("oracle")).episodes(plays)
    ]


def _sql(data: str) -> partial[Sql]:
    return partial(Sql, data, max_rows=10, steps=MAX_TURNS)


@cache
def _questions(data: str) -> list[Task]:
    """Shuffled, since the file has a database's questions together."""
    tasks = list(_sql(data)().tasks("train"))
    return Random(0).sample(tasks, len(tasks))

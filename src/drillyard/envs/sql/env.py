"""The `sql` environment: its options, tools and reward."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

from drillyard.core.episode import Split, Task
from drillyard.core.errors import InputError
from drillyard.core.seeds import derive
from drillyard.core.textfile import user_path
from drillyard.envs.base import Env, Script
from drillyard.envs.options import choices, whole
from drillyard.envs.sql import players
from drillyard.envs.sql.answers import is_right, overlap
from drillyard.envs.sql.catalog import Problem, load
from drillyard.envs.sql.database import Database, QueryError, Result, quoted
from drillyard.envs.sql.display import GLIMPSE, show
from drillyard.envs.sql.isolated import run_isolated
from drillyard.envs.sql.vetting import Limits
from drillyard.envs.tools import tool

DIFFICULTIES = ("easy", "medium", "hard", "extra")

# Progress is worth no more than answering at all, so no amount of exploring beats an answer.
_WEIGHTS = {"correct": 0.9, "answered": 0.05, "progress": 0.05}
_SAMPLE_ROWS = 3


class Sql(Env):
    """Answer a question about a SQLite database, knowing at first only the names of its tables."""

    question: str
    schema_info: str

    def __init__(
        self,
        data: str | os.PathLike[str] | None = None,
        difficulty: str | Sequence[str] = "all",
        max_rows: int = 50,
        query_seconds: float = 2.0,
        steps: int = 10,
        one_shot: bool | float = False,
    ) -> None:
        if not (data is None or (isinstance(data, str | os.PathLike) and str(data).isprintable() and str(data))):
            raise InputError(f"data must be the path of a Spider folder or a question file, not {data!r:.60}.")
        if type(query_seconds) not in (int, float) or not 0 < query_seconds <= 600:
            raise InputError(f"query_seconds must be a number above 0 and at most 600, not {query_seconds!r:.60}.")
        if type(one_shot) not in (bool, int, float) or not 0 <= one_shot <= 1:
            raise InputError(f"one_shot must be true, false or a share from 0 to 1, not {one_shot!r:.60}.")
        self._one_shot_share = float(one_shot)
        self._levels = choices("difficulty", difficulty, DIFFICULTIES)
        self.max_turns = whole("steps", steps, 2, 100)
        self.system = f"Explore the SQLite database, then answer with the values, not the SQL. You have {steps} steps."
        self._limits = Limits(max_rows=whole("max_rows", max_rows, 1, 1_000), query_seconds=float(query_seconds))
        self.catalog = load(None if data is None else user_path(data).absolute(), self._limits)
        self.timeout = Env.timeout + 10 * query_seconds

    def tasks(self, split: Split) -> Sequence[Task]:
        problems = self.catalog.problems[split].values()
        tasks = [problem.task for problem in problems if problem.task.difficulty in self._levels]
        if split == "eval" or not self._one_shot_share:
            return tasks
        # A step takes several questions with one schema and computes it once. Shuffled, to part the paraphrases.
        return [
            replace(task, data={**task.data, "shared_prefix": task.data["database"] * self._is_one_shot(task)})
            for task in sorted(tasks, key=lambda task: derive(task.id))
            if task.id not in self.catalog.problems["eval"]
        ]

    def reset(self, task: Task) -> str:
        """A task with no data of its own gets the question that its seed picks."""
        self.close()
        self._problem = self._find(task)
        self._database = Database(self._problem.source, self._limits.query_seconds)
        self._tables = {name.lower(): name for name in self._database.tables()}
        self._gold = self._database.run(self._problem.sql, self._limits.max_rows)
        self._needed = [name for name in self._gold.tables if name in self._tables]
        self._headers = {self._gold.columns}
        self._seen: set[str] = set()
        self._steps, self._nearest = 0, 0.0
        self.done = self.solved = self._answered = False
        self.question = self._problem.task.data["question"]
        self._one_shot = self._is_one_shot(self._problem.task)
        self.schema_info = "\n".join(["Tables:", *map(self._listed, self._tables.values())])
        return "\n".join([self.schema_info, *["Your first query is your answer."] * self._one_shot, self.question])

    @tool
    def describe(self, table: str) -> str:
        """List a table's columns."""
        self._spend()
        try:
            name = self._table(table)
            columns = self._database.columns(name)
        except QueryError as error:
            return f"Error: {error}"
        self._seen.add(name.lower())
        return ", ".join(columns)

    @tool
    def sample(self, table: str) -> str:
        """Show a table's first rows."""
        self._spend()
        try:
            result = self._run(f"SELECT * FROM {quoted(self._table(table))} LIMIT {_SAMPLE_ROWS}")
        except QueryError as error:
            return f"Error: {error}"
        return show(result, _SAMPLE_ROWS)

    @tool
    def query(self, sql: str) -> str:
        """Run one SELECT."""
        self._spend()
        if self._one_shot:
            self.done = self._answered = True
        try:
            result = self._run(sql)
        except QueryError as error:
            return f"Error: {error}"
        self._nearest = max(self._nearest, overlap(result.rows, result.total, self._gold.rows))
        if self._one_shot:
            self.solved = self._gives_gold(result)
            return "Right" if self.solved else "Wrong"
        return show(result, self._limits.max_rows)

    @tool
    def answer(self, value: Any) -> str:
        """Give the final answer: a value, a list or rows."""
        self._spend()
        self.done = self._answered = True
        self.solved = is_right(value, self._gold.rows, ordered=self._problem.ordered, headers=self._headers)
        return "Right" if self.solved else "Wrong"

    def malformed(self, error: str) -> None:
        self._spend()

    def reward(self) -> dict[str, float]:
        """Progress is the best reached and not a sum, so a repeat earns nothing."""
        found = len(self._seen.intersection(self._needed)) / len(self._needed) if self._needed else self._nearest
        parts = {"correct": self.solved, "answered": self._answered, "progress": (found + self._nearest) / 2}
        return {name: weight * parts[name] for name, weight in _WEIGHTS.items()}

    def close(self) -> None:
        if hasattr(self, "_database"):
            self._database.close()

    def oracle(self) -> Script:
        return players.oracle(self._tidy_sql(), self._to_describe())

    def novice(self, rng: Random) -> Script:
        return players.novice(self._problem.sql, self._to_describe(), list(self._tables.values()), rng)

    def random(self, rng: Random) -> Script:
        return players.random(list(self._tables.values()), rng)

    def _find(self, task: Task) -> Problem:
        problems = self.catalog.problems[task.split]
        if task.id in problems:
            return problems[task.id]
        if task.data or not (tasks := self.tasks(task.split)):
            raise InputError(f"sql has no {task.split} task {task.id!r:.100} with these arguments.")
        return problems[tasks[task.seed % len(tasks)].id]

    def _is_one_shot(self, task: Task) -> bool:
        """A share below 1 is of the training questions alone."""
        share = self._one_shot_share
        return share == 1 or (task.split == "train" and derive("one_shot", task.id) % 1000 < 1000 * share)

    def _listed(self, table: str) -> str:
        with suppress(QueryError):
            if self._one_shot:
                return f"- {table}: {', '.join(self._database.columns(table, types=False))}"
        return f"- {table}"

    def _gives_gold(self, result: Result) -> bool:
        whole = result.total == len(result.rows)
        return whole and is_right(list(result.rows), self._gold.rows, ordered=self._problem.ordered)

    def _tidy_sql(self) -> str:
        from drillyard.envs.sql.tidy import tidied  # sqlglot is slow to import, and only the oracle needs it.

        with suppress(QueryError):
            tables = [self._tables[name] for name in self._needed]
            columns = [name for table in tables for name in self._database.column_names(table)]
            sql = tidied(self._problem.sql, [*columns, *tables])
            if self._database.run(sql, self._limits.max_rows).rows == self._gold.rows:
                return sql
        return self._problem.sql

    def _table(self, name: str) -> str:
        for spelling in (name.lower(), name.strip().strip("\"'`[]").lower()):
            if spelling in self._tables:
                return self._tables[spelling]
        raise QueryError(f"no such table: {name[:60]}")

    def _run(self, sql: str) -> Result:
        result = run_isolated(
            self._problem.source, self._limits.query_seconds, sql, max(self._limits.max_rows, GLIMPSE)
        )
        self._seen.update(result.tables)
        self._headers.add(result.columns)
        return result

    def _to_describe(self) -> list[str]:
        return [] if self._one_shot else [self._tables[name] for name in self._needed[: self.max_turns - 2]]

    def _spend(self) -> None:
        """The limit is on calls as well as turns, because one turn may hold many calls."""
        self._steps += 1
        self.done = self.done or self._steps >= self.max_turns

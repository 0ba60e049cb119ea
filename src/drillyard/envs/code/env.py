"""The `code` environment: its options, its episode and its reward."""

import os
import re
from collections.abc import Sequence
from random import Random

from drillyard.core.episode import Split, Task
from drillyard.core.errors import InputError
from drillyard.envs.base import Env, Script
from drillyard.envs.code.catalogue import built_in
from drillyard.envs.code.data import load
from drillyard.envs.code.fences import fenced, python_blocks
from drillyard.envs.code.mutations import apply, mutations
from drillyard.envs.code.problems import LEVELS, MAX_CODE
from drillyard.envs.code.sandbox.pool import shared_sandbox
from drillyard.envs.options import choices, whole
from drillyard.envs.tools import tool


class Code(Env):
    """Repair a broken Python function, or speed up a slow one, in a few attempts."""

    system = "Fix the Python code. Reply with the whole corrected code in a fenced block, or call submit."
    timeout = 3600.0  # The sandbox limits every run itself. Most of a call can be the wait for a free core.

    def __init__(
        self,
        data: str | os.PathLike[str] | None = None,
        difficulty: str | Sequence[str] = "all",
        sandbox: bool = True,
        attempts: int = 5,
    ) -> None:
        if not (data is None or (isinstance(data, str | os.PathLike) and str(data) and str(data).isprintable())):
            raise InputError(f"data must be a file or the name of a Hub data set, not {data!r:.60}.")
        self._levels = choices("difficulty", difficulty, LEVELS)
        if not isinstance(sandbox, bool):
            raise InputError(f"sandbox must be true or false, not {sandbox!r:.60}.")
        self.max_turns = whole("attempts", attempts, 1, 100)
        runner = shared_sandbox(sandbox)
        self._catalogue = built_in(runner) if data is None else load(runner, str(data)).catalogue

    def tasks(self, split: Split) -> Sequence[Task]:
        tasks = (entry.task for entry in self._catalogue.values())
        return [task for task in tasks if task.split == split and task.difficulty in self._levels]

    def reset(self, task: Task) -> str:
        """A task with no data of its own gets the one that its seed picks."""
        if task.id not in self._catalogue:
            if task.data or not (tasks := self.tasks(task.split)):
                raise InputError(f"code has no {task.split} task {task.id!r:.100} with these arguments.")
            task = tasks[task.seed % len(tasks)]
        self._puzzle, self._given = self._catalogue[task.id].start()
        self._problem = self._puzzle.suite.problem
        self._grades = [self._given]
        self._attempts = 0
        self.done = self.solved = False
        self.buggy_code = self._puzzle.code
        self.error_log, self.test_results = self._given.error_log, self._given.test_results
        speed = " It must be fast on large inputs." if self._puzzle.yardstick else ""
        return f"{self._problem.description}{speed}\n{fenced(self.buggy_code)}\n{self.error_log}"

    @tool
    def submit(self, code: str) -> str:
        """Test the corrected code."""
        return self.reply(code) if code.lstrip().startswith("```") else self._attempt(code)

    def reply(self, text: str) -> str:
        """Submit the last block that defines the function; the others are usually the old code or a demonstration."""
        blocks = python_blocks(text)
        if not blocks:
            return self._spend("Send the code in a fenced block", "No test ran")
        definition = re.compile(rf"\bdef {re.escape(self._problem.function)}\b")
        return self._attempt(next(filter(definition.search, reversed(blocks)), blocks[0]))

    def reward(self) -> dict[str, float]:
        """The best attempt counts. Tests and efficiency share 0.6, by what this task can measure."""
        free = max(self._given.passed, self._puzzle.guessable)
        missing = len(self._puzzle.hidden) - free
        gained = max(free, *(grade.passed for grade in self._grades)) - free
        efficiency = 0.6 if self._given.correct else 0.2 if self._puzzle.yardstick else 0.0
        return {
            "tests": (0.6 - efficiency) * (gained / missing if missing else self.solved),
            "solved": 0.4 * self.solved,
            "efficiency": efficiency * (self.solved and self._grades[-1].efficient),
        }

    def oracle(self) -> Script:
        yield fenced(self._problem.solution)

    def novice(self, rng: Random) -> Script:
        """Gets it right one time in four. Otherwise it changes the wrong thing, or nothing."""
        while True:
            luck = rng.random()
            wrong = self._tinker(rng) if luck < 0.75 else self.buggy_code
            yield fenced(self._problem.solution if luck < 0.25 else wrong)

    def random(self, rng: Random) -> Script:
        while True:
            yield "submit", {"code": self._tinker(rng)}

    def _attempt(self, code: str) -> str:
        if len(code) > 2 * MAX_CODE:
            return self._spend(f"The code is longer than {2 * MAX_CODE} characters", "No test ran")
        grade = self._given
        if code.strip() != self.buggy_code.strip():
            self._grades.append(grade := self._puzzle.grade(code))
            self.solved = grade.efficient if self._given.correct else grade.correct
        return self._spend(grade.error_log, grade.test_results)

    def _tinker(self, rng: Random) -> str:
        return apply(self.buggy_code, *mutations(self.buggy_code, rng.getrandbits(32))[:1])

    def _spend(self, error_log: str, test_results: str) -> str:
        self._attempts += 1
        self.done = self.solved or self._attempts >= self.max_turns
        self.error_log, self.test_results = error_log, test_results
        return f"{error_log}\n{test_results}".strip()

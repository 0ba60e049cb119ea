"""Running tests against code that never sees them.

The tests first run against the true solution, which records their calls. A submission gets only those calls, and gives
back plain values. A second process, which holds none of its code, then replays the tests against these values.
"""

import builtins
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from drillyard.envs.code.problems import Problem, Unusable
from drillyard.envs.code.sandbox.pool import Run, Sandbox
from drillyard.envs.code.sandbox.values import encode, shorten

SOLUTION_SECONDS = 3.0
_HEADROOM = 10
_CONSTANTS_TRIED = 16


@dataclass(frozen=True, kw_only=True)
class Case:
    """A test, with the calls that it makes and the true solution's outcomes."""

    source: str
    calls: tuple[str, ...]
    outcomes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """`failures` has an entry for each case, "" for a pass.

    `fatal` says why the code did not load or finish, and `errors` names the built-in exceptions of its calls. Text that
    the code chose is in `failures` and `fatal` alone.
    """

    failures: tuple[str, ...]
    fatal: str = ""
    stopped: str = ""
    errors: tuple[str, ...] = ()

    @property
    def passed(self) -> int:
        return self.failures.count("")


@dataclass(frozen=True, kw_only=True)
class Suite:
    """`seconds` is the CPU time that a submission gets for its calls."""

    sandbox: Sandbox
    problem: Problem
    cases: tuple[Case, ...]
    seconds: float

    def check(self, code: str, chosen: Sequence[int] | None = None) -> Verdict:
        """Grade `code` on the chosen cases, in one process that is told of no others."""
        chosen = range(len(self.cases)) if chosen is None else chosen
        calls = [call for index in chosen for call in self.cases[index].calls]
        run = self.sandbox.run("answer", self.seconds, code=code, function=self.problem.function, calls=calls)
        if fatal := _load_error(run):
            return Verdict(failures=(fatal,) * len(chosen), fatal=fatal, stopped=run.stopped)
        answers = run.lines[1 : 1 + len(calls)]
        if run.stopped:  # Which calls came in under the limit would depend on the machine.
            answers = []
        given, start = {}, 0
        for index in chosen:
            given[index] = answers[start : (start := start + len(self.cases[index].calls))]
        failures = self._judge(given)
        raised = {_raised(line)[0] for line in answers}
        return Verdict(
            failures=tuple(failures[index] for index in chosen),
            stopped=run.stopped or ("exited early" if len(answers) < len(calls) else ""),
            errors=tuple(sorted(name for name in raised if isinstance(getattr(builtins, name, None), type))),
        )

    def best_constant(self, chosen: Sequence[int]) -> int:
        """The most chosen cases that pass with one outcome for every call. None and the commonest are tried."""
        true = Counter(outcome for index in chosen for outcome in dict.fromkeys(self.cases[index].outcomes))
        best = 0
        for outcome in {encode(["returned", None]), *dict(true.most_common(_CONSTANTS_TRIED))}:
            failures = self._judge({index: [outcome] * len(self.cases[index].calls) for index in chosen})
            best = max(best, sum(not failures[index] for index in chosen))
        return best

    def _judge(self, given: dict[int, list[str]]) -> list[str]:
        """Cases that were not chosen run too, on the true outcomes, because later ones may use what they define."""
        tests = [vars(case) | {"answers": given.get(index, case.outcomes)} for index, case in enumerate(self.cases)]
        solution, function = self.problem.solution, self.problem.function
        run = self.sandbox.run("judge", 2 * self.seconds, solution=solution, function=function, tests=tests)
        if run.stopped or len(run.lines) != len(tests):
            return ["The result is too large to check"] * len(tests)
        return run.lines


def suite(sandbox: Sandbox, problem: Problem) -> Suite:
    """Record the problem's tests. One that makes no call of its own is joined to its neighbour."""
    sources = list(problem.tests)
    cases, seconds = _record(sandbox, problem, sources)
    calling = [index for index, case in enumerate(cases) if case.calls]
    if not calling:
        raise Unusable("no test calls the function")
    if len(calling) < len(cases):
        bounds = zip([0, *calling[1:]], [*calling[1:], len(cases)], strict=True)
        cases, seconds = _record(sandbox, problem, ["\n".join(sources[start:end]) for start, end in bounds])
    return Suite(sandbox=sandbox, problem=problem, cases=cases, seconds=math.ceil(max(1, _HEADROOM * seconds)))


def _record(sandbox: Sandbox, problem: Problem, tests: list[str]) -> tuple[tuple[Case, ...], float]:
    run = sandbox.run("record", SOLUTION_SECONDS, solution=problem.solution, function=problem.function, tests=tests)
    if run.stopped:
        raise Unusable(f"the solution {run.stopped}")
    try:
        found: list[tuple[str, Any]] = list(zip(tests, map(json.loads, run.lines), strict=True))
        errors = {seen["error"] for _, seen in found} - {""}
        cases = tuple(
            Case(source=test, calls=tuple(map(str, seen["calls"])), outcomes=tuple(map(str, seen["outcomes"])))
            for test, seen in found
        )
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Unusable("the solution does not load with the standard library alone") from None
    if errors:
        raise Unusable("a value is not plain" if "NotPlain" in errors else "the solution fails its tests")
    return cases, run.seconds


def _load_error(run: Run) -> str:
    if not run.lines:
        return f"The code {run.stopped or 'exited early'}"
    name, message = _raised(run.lines[0])
    return shorten(f"{name}: {message}".strip(": "))


def _raised(outcome: str) -> tuple[str, str]:
    """The error's type and message, or two empty strings. A returned value is never decoded in this process."""
    if outcome.startswith('["raised"') and len(outcome) < 4000:
        try:
            _, name, message = json.loads(outcome)
            return str(name), str(message)
        except (ValueError, RecursionError):
            pass
    return "", ""

"""A puzzle is code that is confirmed to be wrong or slow, with what grades an attempt to mend it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, islice

from drillyard.core.seeds import derive
from drillyard.envs.code.grading import Suite, Verdict
from drillyard.envs.code.growth import TimingBaseline
from drillyard.envs.code.mutations import Edit, apply, mutations
from drillyard.envs.code.problems import Unusable

_MOST_TRIED = 60


@dataclass(frozen=True, kw_only=True)
class Grade:
    """`error_log` and `test_results` are all that the player is told. `efficient` is only ever true if `correct`."""

    passed: int
    correct: bool
    efficient: bool
    error_log: str
    test_results: str


@dataclass(frozen=True, kw_only=True)
class Puzzle:
    """`shown` and `hidden` index the suite's cases."""

    suite: Suite
    yardstick: TimingBaseline | None
    code: str
    shown: tuple[int, ...]
    hidden: tuple[int, ...]

    @cached_property
    def guessable(self) -> int:
        """The hidden tests that code can pass without reading its arguments."""
        return self.suite.best_constant(self.hidden)

    def grade(self, code: str) -> Grade:
        """The example runs in a process of its own, so that its messages cannot carry the hidden inputs out."""
        example = self.suite.check(code, self.shown)
        if example.fatal or example.stopped:
            hidden = Verdict(failures=("not run",) * len(self.hidden))
        else:
            hidden = self.suite.check(code, self.hidden)
        error = example.fatal or "".join(example.failures)
        if example.stopped and not example.fatal:
            error = f"{error or 'The code gave no result'} (it {example.stopped})"
        if not error and hidden.passed < len(self.hidden):
            cause = f"the code {hidden.stopped}" if hidden.stopped else ", ".join(hidden.errors[:3])
            error = f"A hidden test failed: {cause or 'wrong result'}"
        correct, efficient = not error, False
        if correct and self.yardstick:
            error = self.yardstick.complaint(code)
            efficient = not error
        results = f"{hidden.passed}/{len(self.hidden)} hidden tests pass"
        return Grade(passed=hidden.passed, correct=correct, efficient=efficient, error_log=error, test_results=results)


def puzzle(suite: Suite, yardstick: TimingBaseline | None, code: str, verdict: Verdict) -> Puzzle:
    """Show the shortest case that `code` fails, unless it is the only one: special-casing it would then be a solve."""
    cases = suite.cases
    failing = [index for index, failure in enumerate(verdict.failures) if failure]
    if len({cases[index].calls for index in failing}) > 1:
        choices = failing
    else:
        kept = {cases[index].calls for index in failing or [0]}
        choices = [index for index, case in enumerate(cases) if case.calls not in kept]
    shown = tuple(sorted(choices, key=lambda index: len("".join(cases[index].calls)))[:1])
    hidden = tuple(index for index, case in enumerate(cases) if all(case.calls != cases[s].calls for s in shown))
    return Puzzle(suite=suite, yardstick=yardstick, code=code, shown=shown, hidden=hidden)


def given_puzzle(suite: Suite, yardstick: TimingBaseline | None, code: str) -> Puzzle:
    verdict = suite.check(code)
    if not any(verdict.failures) and not (yardstick and yardstick.complaint(code)):
        raise Unusable("the buggy code passes every test")
    return puzzle(suite, yardstick, code, verdict)


def mutants(suite: Suite, yardstick: TimingBaseline | None, bugs: int) -> Iterator[Puzzle]:
    """Distinct puzzles with one bug or two. Each bug fails by itself, and each puzzle has a failing example."""
    solution = suite.problem.solution
    singles = _failing(suite, ((edit,) for edit in mutations(solution, derive(suite.problem.id))[:_MOST_TRIED]))
    if bugs == 2:
        edits = [edit for (edit,), _ in islice(singles, 8)]
        pairs = sorted(combinations(range(len(edits)), 2), key=lambda pair: pair[1] - pair[0])
        singles = _failing(suite, ((edits[a], edits[b]) for a, b in pairs if _apart(edits[a], edits[b])))
    for chosen, verdict in singles:
        yield puzzle(suite, yardstick, apply(solution, *chosen), verdict)


def _failing(suite: Suite, candidates: Iterator[tuple[Edit, ...]]) -> Iterator[tuple[tuple[Edit, ...], Verdict]]:
    """Mutants that come near the time limit are left out: they grade slowly, and a faster machine may pass them."""
    hurried = replace(suite, seconds=suite.seconds / 4)
    needed = min(2, len({case.calls for case in suite.cases}))
    seen = set()
    for edits in candidates:
        code = apply(suite.problem.solution, *edits)
        if code not in seen:
            seen.add(code)
            verdict = hurried.check(code)
            failed = {case.calls for case, failure in zip(suite.cases, verdict.failures, strict=True) if failure}
            if len(failed) >= needed and not verdict.stopped and "MemoryError" not in verdict.errors:
                yield edits, verdict


def _apart(first: Edit, second: Edit) -> bool:
    return first.end < second.start or second.end < first.start

"""Whether code's running time grows faster than the true solution's.

The same number of items is given twice: as many small inputs, and as one large one. Linear code takes about as long for
both, and quadratic code up to 128 times longer for the second. The kernel measures the CPU time, so work inside a
builtin counts, waiting for a core does not, and the code cannot report its own figure.
"""

import json
from dataclasses import dataclass

from drillyard.envs.code.problems import Problem, Unusable
from drillyard.envs.code.sandbox.pool import Run, Sandbox

SMALL, LARGE = 256, 32_768

_TOLERANCE = 6  # Times the solution's growth. About midway, as a ratio, between n log n and a cheap quadratic.
_MOST_PADDING = 5  # Time on small inputs counts up to this many times the solution's, so wasting it there is no help.
_DOUBT = 1.5  # A figure within this factor of the line is measured again.
_REPEATS = 3
_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Calls, with the true solution's outcomes and its least CPU time."""

    calls: list[str]
    outcomes: list[object]
    seconds: float


@dataclass(frozen=True, kw_only=True)
class TimingBaseline:
    sandbox: Sandbox
    function: str
    small: Batch
    large: Batch

    def complaint(self, code: str) -> str:
        """What is wrong with `code` at scale, or ""."""
        allowed = _TOLERANCE * max(1, self.large.seconds / self.small.seconds)
        small, large = _MOST_PADDING * self.small.seconds, float("inf")
        for _ in range(_REPEATS):
            run = self._run(code, self.small, allowed * _MOST_PADDING * self.small.seconds)
            if not run.stopped and _outcomes(run) == self.small.outcomes:
                small = min(small, run.seconds)
                run = self._run(code, self.large, _DOUBT * allowed * small)
                large = min(large, run.seconds)
                if not run.stopped and _outcomes(run) == self.large.outcomes:
                    if _DOUBT * large < allowed * small:
                        break
                    continue
            return _TOO_SLOW if run.stopped else "It is wrong on large inputs"
        return "" if large <= allowed * small else _TOO_SLOW

    def _run(self, code: str, batch: Batch, seconds: float) -> Run:
        return self.sandbox.run("answer", seconds, code=code, function=self.function, calls=batch.calls)


_TOO_SLOW = f"It is too slow on inputs of size {LARGE}"


def yardstick(sandbox: Sandbox, problem: Problem) -> TimingBaseline:
    sizes = [SMALL] * (LARGE // SMALL) + [LARGE]
    calls = sandbox.run("generate", _SECONDS, workload=problem.workload, sizes=sizes).lines
    if len(calls) != len(sizes):
        raise Unusable("the workload does not give a list of plain arguments")

    def measure(calls: list[str]) -> Batch:
        runs = []
        for _ in range(_REPEATS):
            runs.append(sandbox.run("answer", _SECONDS, code=problem.solution, function=problem.function, calls=calls))
            if runs[-1].stopped or sum(line.startswith('["returned"') for line in runs[-1].lines) != len(calls) + 1:
                raise Unusable("the solution fails on the workload")
        least = max(0.005, min(run.seconds for run in runs))  # Some kernels count in ticks, and may report 0.
        return Batch(calls=calls, outcomes=_outcomes(runs[0]), seconds=least)

    return TimingBaseline(
        sandbox=sandbox, function=problem.function, small=measure(calls[:-1]), large=measure(calls[-1:])
    )


def _outcomes(run: Run) -> list[object]:
    try:
        return [json.loads(line, object_hook=_unordered) for line in run.lines]
    except (ValueError, TypeError, RecursionError):
        return []


def _unordered(tagged: dict[str, list[object]]) -> object:
    """Sets and dicts are equal in any order."""
    return {tag: sorted(v, key=repr) if tag in ("set", "frozenset", "dict") else v for tag, v in tagged.items()}

"""What a confined child can be asked to do. Each job yields its results as lines.

A call is `[arguments, keywords]` and an outcome is `["returned", value]` or `["raised", type, message]`, both encoded.
Only `answer` runs a submission, and it is given nothing but the calls.
"""

import builtins
import json
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .values import NotPlain, decode, encode, shorten

Namespace = dict[str, Any]


def answer(code: str, function: str, calls: list[str]) -> Iterator[str]:
    """The outcome of loading `code`, and then of each call."""
    try:
        namespace = _load(code)
        if not callable(namespace.get(function)):
            raise NameError(f"the code does not define {function}")
    except BaseException as error:
        yield _raised(error)
        return
    yield encode(["returned", None])
    for call in calls:
        yield _outcome(namespace[function], call)


def record(solution: str, function: str, tests: list[str]) -> Iterator[str]:
    """For each test, run against the true solution: its calls, their outcomes, and the type of its error if any."""
    for calls, outcomes, error in _observe(solution, function, tests):
        yield json.dumps({"calls": calls, "outcomes": outcomes, "error": error})


def judge(solution: str, function: str, tests: list[dict[str, Any]]) -> Iterator[str]:
    """Run each test against the `answers` that a submission gave. Yields "" for a pass, and else what went wrong."""
    namespace = _load(solution).copy()
    for test in tests:
        pending = list(zip(test["calls"], test["answers"], strict=False))[::-1]
        complete = len(pending) == len(test["calls"])
        namespace[function] = _replayer(pending)
        failed = _run(test["source"], namespace)
        yield "" if complete and not failed and not pending else _explain(function, test)


def pin(solution: str, function: str, examples: list[str]) -> Iterator[str]:
    """An assertion for each call that the examples make, expecting what the solution returns. "!" if one is wrong."""
    for calls, outcomes, error in _observe(solution, function, examples):
        if error == "AssertionError":
            yield "!"
        for call, outcome in zip(calls, outcomes, strict=True):
            kind, value, *_ = decode(outcome)
            if kind == "returned" and value is not None:
                text = _spell(function, call)
                close = f"abs({text} - {value!r}) <= 1e-9 * {max(1.0, abs(value))!r}" if type(value) is float else ""
                yield f"assert {close or f'{text} == {value!r}'}"


def generate(workload: str, sizes: list[int]) -> Iterator[str]:
    """A call for each size, from an expression in `n` and `rng` that gives the list of arguments."""
    rng, expression = random.Random(0), compile(workload, "workload", "eval")
    for size in sizes:
        yield encode([list(eval(expression, {"n": size, "rng": rng})), {}])


def _load(code: str) -> Namespace:
    random.seed(0)
    module = sys.modules["solution"] = ModuleType("solution")
    exec(compile(code, "solution.py", "exec", dont_inherit=True), vars(module))
    return vars(module)


def _run(source: str, namespace: Namespace) -> str:
    """The type of the error that `source` raises, or ""."""
    random.seed(0)
    try:
        exec(compile(source, "test.py", "exec", dont_inherit=True), namespace)
    except BaseException as error:
        return type(error).__name__
    return ""


def _observe(solution: str, function: str, sources: list[str]) -> Iterator[tuple[list[str], list[str], str]]:
    """Run the sources in turn. They get a copy of the solution's names, so its recursive calls are not noted."""
    namespace = _load(solution).copy()
    true = namespace[function]
    noted: list[tuple[str, str]] = []

    def note(*arguments: Any, **keywords: Any) -> Any:
        call = encode([list(arguments), keywords])
        noted.append((call, _outcome(true, call)))
        return _enact(noted[-1][1])

    for source in sources:
        namespace[function] = note
        error = _run(source, namespace)
        yield [call for call, _ in noted], [outcome for _, outcome in noted], error
        noted.clear()


def _outcome(function: Callable[..., Any], call: str) -> str:
    arguments, keywords = decode(call)
    try:
        return encode(["returned", function(*arguments, **keywords)])
    except BaseException as error:
        return _raised(error)


def _raised(error: BaseException) -> str:
    message = f"{error.msg} (line {error.lineno})" if isinstance(error, SyntaxError) else str(error)
    return encode(["raised", type(error).__name__, shorten(message)])


def _enact(outcome: str) -> Any:
    """Return what the outcome returned, or raise the built-in error that it names."""
    kind, value, *message = decode(outcome)
    if kind == "returned":
        return value
    error = NotPlain if value == "NotPlain" else getattr(builtins, value, None)
    raise (error if isinstance(error, type) and issubclass(error, Exception) else Exception)(*message)


def _replayer(pending: list[tuple[str, str]]) -> Callable[..., Any]:
    def replay(*arguments: Any, **keywords: Any) -> Any:
        if pending[-1][0] != encode([list(arguments), keywords]):
            raise LookupError("the test made another call than it did with the true solution")
        return _enact(pending.pop()[1])

    return replay


def _spell(function: str, call: str) -> str:
    arguments, keywords = decode(call)
    return f"{function}({', '.join([*map(repr, arguments), *(f'{k}={v!r}' for k, v in keywords.items())])})"


def _explain(function: str, test: dict[str, Any]) -> str:
    """Describe the first call whose answer is not the true solution's."""
    answers = [*test["answers"], *[None] * len(test["calls"])]
    compared = list(zip(test["calls"], answers, test["outcomes"], strict=False))
    call, given, wanted = next((three for three in compared if three[1] != three[2]), compared[0])
    try:
        spelled = shorten(_spell(function, call))
    except ValueError:
        spelled = f"{function}(...)"
    return f"{spelled} {_tell(given, 'returned ', 'raised ')}, expected {_tell(wanted, '', '')}"


def _tell(outcome: Any, returned: str, raised: str) -> str:
    try:
        kind, value, *message = decode(outcome)
        return shorten(f"{returned}{value!r}" if kind == "returned" else f"{raised}{value}: {message[0]}".strip(": "))
    except Exception:
        return "gave no result"

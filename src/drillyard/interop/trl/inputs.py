"""The recipe keys that are named after TRL's, and the environment that they make."""

import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from drillyard.core.episode import Task
from drillyard.core.errors import InputError, suggest
from drillyard.envs.configured import EnvFactory
from drillyard.envs.tables import numbered
from drillyard.interop.datasets import Row, canonical, load_data_sets
from drillyard.interop.named import load_named
from drillyard.interop.trl.calls import lacking
from drillyard.interop.trl.env import ToolRows, TrlEnv, env_class, takes_tools, tool_names
from drillyard.interop.trl.pool import Pool
from drillyard.interop.trl.rewards import Rewards, TrainerState, function_name
from drillyard.interop.trl.splits import Tasks, hold_out, row_tasks, seeded_tasks

# How a stored recipe spells a value that was a Python object.
_OBJECT = "<python>"


@dataclass(frozen=True, kw_only=True)
class TrlInputs:
    """Nothing is read or imported until a method needs it. `holds_out` is false for a run that never evaluates.

    A phase with rows of its own is `evaluated_on` the run's held-out tasks, whose columns' types it takes.
    `compute` is the recipe's table, for reward models.
    """

    train_dataset: Any = None
    eval_dataset: Any = None
    reward_funcs: Sequence[Any] = ()
    reward_weights: Sequence[float] | None = None
    seed: int = 0
    holds_out: bool = True
    compute: Any = None
    evaluated_on: Sequence[Task] | None = None
    state: TrainerState = field(default_factory=TrainerState)

    def given(self) -> bool:
        return bool(self._data_sets() or self.reward_funcs)

    def functions(self) -> list[Callable[..., Any]]:
        """Less the reward models, which this would load."""
        return [_function(item) for item in self.reward_funcs if not (_is_placeholder(item) or names_model(item))]

    def factory(self, cls: type | None, arguments: Mapping[str, Any]) -> EnvFactory:
        """For a TRL-style class and its constructor's arguments, or for the prompts alone."""
        rewards = self._rewards()
        offers_tools = not (cls and takes_tools(cls))
        rows = self._rows(need_prompt=cls is None, offers_tools=offers_tools)
        offered = [tool for found in rows.values() for row in found if offers_tools for tool in row.get("tools") or ()]
        for key, columns in ({key: list(found[0]) for key, found in rows.items()} or {"train_dataset": []}).items():
            rewards.check(key, [*columns, "environments"] if cls else columns)
            if cls:
                _check_reset(cls, key, columns)
        if cls is None:
            return partial(ToolRows if offered else TrlEnv, None, self._tasks(rows, has_class=False), rewards)
        if unknown := min({tool["function"]["name"] for tool in offered} - set(tool_names(cls)), default=None):
            raise InputError(
                f"A row's `tools` has {unknown!r:.60}, and {cls.__name__} has no method to run it. "
                + suggest(unknown, tool_names(cls))
            )
        return partial(env_class(cls), Pool(partial(cls, **arguments)), self._tasks(rows, has_class=True), rewards)

    def graded_prompts(self) -> tuple[Tasks, Rewards]:
        """For an environment that brings only tools."""
        rewards, rows = self._rewards(), self._rows(need_prompt=True, offers_tools=False)
        for key, found in rows.items():
            rewards.check(key, [*found[0], "environments"])
        return self._tasks(rows, has_class=False), rewards

    def agent_tasks(self) -> Tasks:
        """For a function agent, which gives its own reward."""
        if self.reward_funcs:
            raise InputError("A function agent returns its own reward. Remove reward_funcs.")
        return self._tasks(self._rows(need_prompt=False, offers_tools=False), has_class=True)

    def names(self) -> dict[str, Any]:
        """The keys that may hold Python objects, as TOML can store them."""
        names: dict[str, Any] = {k: stored_name(v) for k, v in self._data_sets().items()}
        functions = [f if isinstance(f, str) else f"{_OBJECT} {function_name(f)}" for f in self.reward_funcs]
        return names | ({"reward_funcs": functions} if functions else {})

    def digests(self) -> dict[str, str]:
        """Short hashes of the rows and of the functions' own source. A data set on the Hub has none."""
        digests = {key: found for key, source in self._data_sets().items() if (found := rows_digest(key, source))}
        if self.reward_funcs and not any(map(_is_placeholder, self.reward_funcs)):
            codes = [Path(f).name if names_model(f) else _code(_function(f)) for f in self.reward_funcs]
            digests["reward_funcs"] = digest(canonical(codes).encode())
        return digests

    def _rewards(self) -> Rewards:
        for key, value in [*self._data_sets().items(), *(("reward_funcs", item) for item in self.reward_funcs)]:
            if _is_placeholder(value):
                raise InputError(f"{key} was a Python object in this run. Repeat the Python call, or set {key}.")
        functions = [_function(item, self.compute) for item in self.reward_funcs]
        return Rewards(functions, self.reward_weights or [1.0] * len(functions), self.state)

    def _data_sets(self) -> dict[str, Any]:
        sources = {"train_dataset": self.train_dataset, "eval_dataset": self.eval_dataset}
        return {key: source for key, source in sources.items() if source is not None}

    def _rows(self, *, need_prompt: bool, offers_tools: bool) -> dict[str, list[Row]]:
        held_out = [dict(task.data) for task in self.evaluated_on or ()]
        sources = {key: rows for key, rows in self._data_sets().items() if key == "train_dataset" or not held_out}
        return load_data_sets(sources, need_prompt=need_prompt, offers_tools=offers_tools, beside=held_out)

    def _tasks(self, rows: Mapping[str, list[Row]], *, has_class: bool) -> Tasks:
        if not rows:
            return seeded_tasks({})
        train = rows["train_dataset"]
        first = canonical(train[0])
        if has_class and "seed" not in train[0] and all(canonical(r) == first for part in rows.values() for r in part):
            return seeded_tasks(train[0])  # One row repeated is how TRL drives a class that makes up its own problems.
        tasks = row_tasks(train, "train")
        if self.evaluated_on is not None:
            return {"train": [replace(task, id=f"phase-{task.id}") for task in tasks], "eval": self.evaluated_on}
        if "eval_dataset" in rows:
            return {"train": tasks, "eval": row_tasks(rows["eval_dataset"], "eval")}
        return hold_out(tasks, self.seed, by_prompt=not has_class) if self.holds_out else {"train": tasks, "eval": []}


def stored_name(rows: Any) -> str:
    return rows if isinstance(rows, str) else _OBJECT


def rows_digest(key: str, source: Any) -> str | None:
    if not isinstance(source, str):
        return digest(canonical([row for _, row in numbered(key, source)]).encode())
    with suppress(OSError, ValueError):  # Not a file; if it should be, loading it says so.
        return digest(Path(source).read_bytes())
    return None


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_OBJECT)


def _function(item: Any, compute: Any = None) -> Callable[..., Any]:
    function = item
    if names_model(item):
        from drillyard.engine.reward_model import reward_model  # It loads torch.

        return reward_model(item, compute)
    if isinstance(item, str):
        function = load_named(item, f"Reward function {item}")
    if not callable(function) or isinstance(function, type) or hasattr(function, "state_dict"):
        raise InputError(
            f"reward_funcs: {item!r:.80} is not a function. Give file.py:name, package.module:name, "
            "or a reward model's name or folder."
        )
    return function


def names_model(item: Any) -> bool:
    return isinstance(item, str) and (":" not in item or Path(item).is_dir())


def _check_reset(cls: Any, key: str, columns: Sequence[str]) -> None:
    offered = [*columns, "prompt", "seed"]
    if inspect.isfunction(inspect.getattr_static(cls, "reset")) and (
        argument := lacking(partial(cls.reset, None), offered)
    ):
        hint = suggest(argument, offered) if columns else "Give a train_dataset, or extend drillyard.Env to get a Task."
        raise InputError(
            f"{cls.__name__}.reset needs the argument {argument!r}, which is not a column of {key}. {hint}"
        )


def _code(function: Any) -> Any:
    if isinstance(function, partial):
        return [_code(function.func), function.args, function.keywords]
    try:
        return inspect.getsource(function if inspect.isroutine(function) else type(function)).strip()
    except (OSError, TypeError, SyntaxError):  # Typed at a prompt, or compiled.
        return function_name(function)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]

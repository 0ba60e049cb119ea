"""From what the user calls an environment to a factory for it, and its tasks."""

import inspect
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from drillyard.core.episode import Split, Task
from drillyard.core.errors import InputError, describe, suggest
from drillyard.envs.base import Env, WholeTurnEnv, check_names, defines
from drillyard.envs.configured import Configured, EnvFactory, Judge, User
from drillyard.envs.main_thread import MainThread
from drillyard.envs.tools import method
from drillyard.interop.datasets import canonical
from drillyard.interop.named import load_named
from drillyard.interop.trl.env import TrlEnv
from drillyard.interop.trl.inputs import TrlInputs

BUILT_IN = {
    "ops": "drillyard.envs.ops.env:Ops",
    "sql": "drillyard.envs.sql.env:Sql",
    "wordle": "drillyard.envs.wordle.env:Wordle",
    "code": "drillyard.envs.code.env:Code",
    "calls": "drillyard.envs.calls.env:Calls",
}
MCP = "mcp"
VERIFIERS = "verifiers:"


class Source:
    """An environment with its arguments, checked by building one. `probe` is that one: it is never played."""

    def __init__(
        self,
        env: str | type | None,
        arguments: Mapping[str, Any],
        trl: TrlInputs | None = None,
        solved_at: float | None = None,
        has_judges: bool = False,
    ) -> None:
        trl = trl or TrlInputs()
        self.name = "train_dataset" if env is None else env if isinstance(env, str) else env.__name__
        self.arguments = arguments
        self.only_prompts = env in (None, MCP)
        self.trainer_state = trl.state
        self.built_in = env in BUILT_IN
        if env == MCP and (trl.train_dataset is None or not (trl.reward_funcs or has_judges)):
            raise InputError(
                "An MCP server has only tools. Name it in a recipe that has its tasks as train_dataset, "
                "and reward_funcs or [[judges]]."
            )
        make, cls = _factory(self.name, env, arguments, trl), class_of(env)
        self.make_env = Configured(
            make=make,
            main_thread=MainThread(needed=getattr(cls, "main_thread", None) is True, watched=not self.built_in),
            knows_solved=self.built_in,
            solved_at=solved_at,
            compares=bool(trl.reward_funcs),
            stateless=env is None,
            has_judges=has_judges,
        )
        self.probe: Env = self._guarded("could not be built", self.make_env)
        if isinstance(self.probe, TrlEnv):  # Such classes often connect in their constructor.
            with suppress(Exception):  # Its `close` may count on a `reset`.
                self.probe.close()
        self._tasks: dict[Split, Sequence[Task]] = {}
        for needed in ("reset",) if has_judges else ("reset", "reward"):
            if not defines(self.probe, needed):
                raise InputError(f"Environment {self.name} needs a `{needed}` method.")

    @property
    def is_costly(self) -> bool:
        """Whether each episode goes to another machine, or starts a process."""
        from drillyard.interop.openenv.address import Address

        url = (self.arguments.get("url") or "") if self.name == MCP else self.name
        if is_url(url):
            return not Address.parse(url).local
        return self.name.startswith(VERIFIERS) or (self.name == MCP and bool(self.arguments.get("isolate")))

    def tasks(self, split: Split) -> Sequence[Task]:
        """At least one, each with an id of its own."""
        if not (tasks := self.listed(split)):
            raise InputError(f"Environment {self.name} has no {split} tasks with these arguments.")
        return tasks

    def listed(self, split: Split) -> Sequence[Task]:
        """As `tasks`, but there may be none."""
        if split not in self._tasks:
            tasks = self._guarded(f"could not list its {split} tasks", lambda: list(method(self.probe, "tasks")(split)))
            seen: set[str] = set()
            for task in tasks:
                if not isinstance(task, Task):
                    raise InputError(f"Environment {self.name}: `tasks` must return Task objects, not {task!r:.60}.")
                if task.id in seen:
                    raise InputError(f"Environment {self.name} has two {split} tasks with the id {task.id!r}.")
                seen.add(task.id)
            self._tasks[split] = tasks
        return self._tasks[split]

    def leave_out_of_training(self, ids: Collection[str]) -> None:
        self._tasks["train"] = [task for task in self.listed("train") if task.id not in ids]

    def hold_out_only(self, ids: Collection[str]) -> None:
        """Of either split. Any that were for training no longer are."""
        moved = [replace(task, split="eval") for task in self.listed("train") if task.id in ids]
        self._tasks["eval"] = [*(task for task in self.listed("eval") if task.id in ids), *moved]
        self.leave_out_of_training(ids)

    def members(self, *, trained: bool = False) -> "Mapping[str, Source]":
        """The environments that it mixes, by name, or only those that are `trained` on. One alone has no name."""
        return {"": self}

    def add_models(self, judges: Sequence[Judge], user: User | None) -> None:
        if user and isinstance(self.probe, WholeTurnEnv):
            raise InputError(f"The agent {self.name} runs its own conversation, so it takes no [user].")
        self.make_env = replace(self.make_env, judges=judges, user=user)

    def _guarded(self, failure: str, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Environment {self.name} {failure}. {describe(error)}") from error


def is_url(env: str) -> bool:
    return env.lower().startswith(("http://", "https://", "ws://", "wss://"))


def class_of(env: str | type | None) -> Any:
    """None for one that runs in another process."""
    if not isinstance(env, str):
        return env
    return None if is_url(env) or env == MCP or env.startswith(VERIFIERS) else _find(env)


def leaked_tasks(
    train: Sequence[Task], held_out: Sequence[Task], *, by_prompt: bool = False
) -> Iterator[tuple[Task, Task]]:
    """A held-out task, and a training task that repeats it: by id, or by content under another id. Nothing is reset.

    Content is the data where that tells the held-out tasks apart, and otherwise the data with the seed and difficulty.
    With `by_prompt` it is the prompt alone, for tasks that show the model nothing else.
    """

    def data(task: Task) -> str:
        return json.dumps(task.data, sort_keys=True, default=repr)

    by_data = len(held_out) > 1 and len({data(task) for task in held_out}) == len(held_out)

    def content(task: Task) -> object:
        if by_prompt:
            return canonical([task.data["prompt"], task.data.get("system")])
        if by_data:
            return data(task)
        return (task.seed, task.difficulty, data(task)) if task.seed or task.data else task.id

    by_id, by_content = {task.id: task for task in held_out}, {content(task): task for task in held_out}
    for task in train:
        if repeated := by_id.get(task.id) or by_content.get(content(task)):
            yield repeated, task


def _factory(name: str, env: str | type | None, arguments: Mapping[str, Any], trl: TrlInputs) -> EnvFactory:
    if env is None:
        if arguments:
            raise InputError("env_args has no use without env. Remove it, or name the class that takes it.")
        return trl.factory(None, {})
    if env == MCP:
        if not find_spec("mcp"):
            raise InputError("An MCP server needs the mcp extra: pip install 'drillyard[mcp]'.")
        from drillyard.interop.mcp.env import factory

        return factory(arguments, trl)
    if name.startswith(VERIFIERS):
        _refuse_data(name, trl)
        from drillyard.interop.verifiers.env import factory as verifiers_factory

        return verifiers_factory(name.removeprefix(VERIFIERS), arguments, trl)
    if isinstance(env, str) and is_url(env):
        _refuse_data(name, trl)
        from drillyard.interop.openenv.client.connect import connect  # Its libraries are slow to load.

        return connect(env, arguments)
    cls = class_of(env)
    if inspect.isfunction(cls):
        from drillyard.interop.openai.agent import FunctionAgent  # Its libraries are slow to load.

        try:
            inspect.signature(cls).bind("task", "base_url", **arguments)
        except TypeError as error:
            raise InputError(f"The agent {name} must take (task, base_url), then any env_args: {error}.") from None
        return partial(FunctionAgent, partial(cls, **arguments), trl.agent_tasks())
    if not (isinstance(cls, type) and callable(getattr(cls, "reset", None))):
        raise InputError(
            f"Environment {name} must be a class that extends drillyard.Env or has `reset`, or a function."
        )
    parameters = inspect.signature(cls).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in arguments:
            if key not in parameters:
                raise InputError(f"Environment {name} has no argument {key!r}. {suggest(key, parameters)}")
    if not issubclass(cls, Env):
        return trl.factory(cls, arguments)
    _refuse_data(name, trl)
    check_names(cls)
    return partial(cls, **arguments)


def _refuse_data(name: str, trl: TrlInputs) -> None:
    if trl.given():
        raise InputError(
            f"Environment {name} has its own tasks and reward. Remove train_dataset and reward_funcs, "
            'or use them with no env, with a TRL-style class, or with env = "mcp" for an MCP server.'
        )


def _find(name: str) -> Any:
    if not (full_name := BUILT_IN.get(name, name)).rpartition(":")[0]:
        raise InputError(
            f"No environment {name!r}. {suggest(name, [*BUILT_IN, MCP])} "
            "Your own is file.py:Name or package.module:Name."
        )
    return load_named(full_name, f"Environment {name}")

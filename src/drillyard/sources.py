"""From what the user calls an environment to a factory for it, and its tasks."""

import importlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from drillyard.envs.base import Env, defines
from drillyard.envs.session import EnvFactory
from drillyard.episode import Split, Task
from drillyard.errors import InputError, describe, suggest
from drillyard.seeds import derive

BUILT_IN = {
    "ops": "drillyard.envs.ops.env:Ops",
    "sql": "drillyard.envs.sql.env:Sql",
    "wordle": "drillyard.envs.wordle.env:Wordle",
    "code": "drillyard.envs.code.env:Code",
}


class Source:
    """An environment with its arguments, checked by building one. `probe` is that one: it is never played."""

    def __init__(self, env: str | type, arguments: Mapping[str, Any]) -> None:
        self.name = env if isinstance(env, str) else env.__name__
        self.make_env: EnvFactory = _factory(self.name, env, arguments)
        self.probe: Env = self._guarded("could not be built", self.make_env)
        self._tasks: dict[Split, Sequence[Task]] = {}
        for method in ("reset", "reward"):
            if not defines(self.probe, method):
                raise InputError(f"Environment {self.name} needs a `{method}` method.")

    def tasks(self, split: Split) -> Sequence[Task]:
        """At least one, each with an id of its own."""
        if split not in self._tasks:
            tasks = self._guarded(f"could not list its {split} tasks", lambda: list(self.probe.tasks(split)))
            if not tasks:
                raise InputError(f"Environment {self.name} has no {split} tasks with these arguments.")
            seen: set[str] = set()
            for task in tasks:
                if not isinstance(task, Task):
                    raise InputError(f"Environment {self.name}: `tasks` must return Task objects, not {task!r:.60}.")
                if task.id in seen:
                    raise InputError(f"Environment {self.name} has two {split} tasks with the id {task.id!r}.")
                seen.add(task.id)
            self._tasks[split] = tasks
        return self._tasks[split]

    def _guarded(self, failure: str, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Environment {self.name} {failure}. {describe(error)}") from error


def is_url(env: str) -> bool:
    return env.lower().startswith(("http://", "https://", "ws://", "wss://"))


def leaked_task(train: Sequence[Task], held_out: Sequence[Task]) -> tuple[Task, Task] | None:
    """A held-out task and the training task that it repeats: by id, or by content under another id.

    Content is the data where that tells the held-out tasks apart, and otherwise the data with the seed and difficulty.
    """

    def data(task: Task) -> str:
        return json.dumps(task.data, sort_keys=True, default=repr)

    by_data = len(held_out) > 1 and len({data(task) for task in held_out}) == len(held_out)

    def content(task: Task) -> object:
        if by_data:
            return data(task)
        return (task.seed, task.difficulty, data(task)) if task.seed or task.data else task.id

    for key in (lambda task: task.id, content):
        known = {key(task): task for task in train}
        for task in held_out:
            if key(task) in known:
                return task, known[key(task)]
    return None


def _factory(name: str, env: str | type, arguments: Mapping[str, Any]) -> EnvFactory:
    if isinstance(env, str) and is_url(env):
        from drillyard.remote.env import connect  # The client's libraries are loaded only when they are needed.

        return connect(env, arguments)
    cls = _find(env) if isinstance(env, str) else env
    if not (isinstance(cls, type) and issubclass(cls, Env)):
        raise InputError(f"Environment {name} must be a class that extends drillyard.Env.")
    parameters = inspect.signature(cls).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in arguments:
            if key not in parameters:
                raise InputError(f"Environment {name} has no argument {key!r}. {suggest(key, parameters)}")
    return partial(cls, **arguments)


def _find(name: str) -> Any:
    place, _, attribute = BUILT_IN.get(name, name).rpartition(":")
    if not place:
        raise InputError(
            f"No environment {name!r}. {suggest(name, BUILT_IN)} Your own is file.py:Name or package.module:Name."
        )
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"Environment {name}: the file {place} does not exist.")
    try:
        module = _run_file(Path(place).resolve()) if place.endswith(".py") else _import(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"Environment {name}: importing {place} failed. {describe(error)}") from error
    if not hasattr(module, attribute):
        classes = [key for key, value in vars(module).items() if isinstance(value, type) and value is not Env]
        raise InputError(f"Environment {name}: {place} has no {attribute!r}. {suggest(attribute, classes)}")
    return getattr(module, attribute)


def _import(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _run_file(path: Path) -> ModuleType:
    """Import a file once for each version of its text. It may import its neighbours."""
    name = f"drillyard_env_{derive(str(path), path.read_bytes().hex()):x}"
    if name not in sys.modules:
        _search(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))

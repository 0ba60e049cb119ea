"""The environment that a server offers: its tasks and its description."""

import asyncio
import inspect
import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any, get_args

from drillyard.core.episode import Split, Task
from drillyard.core.errors import InputError
from drillyard.envs.base import Env, WholeTurnEnv, defines
from drillyard.envs.configured import EnvFactory
from drillyard.interop.openenv.server.shapes import SHAPES, Shape
from drillyard.interop.openenv.wire import ACTION, PROTOCOL, Refused, Reset

LONGEST_TIMEOUT = 86_400.0  # JSON has no infinity.
_LISTED = ("id", "seed", "difficulty", "cluster")


class Catalogue:
    """`name` is ENV as the user wrote it. `probe` is an instance that is never played."""

    def __init__(self, name: str, make_env: EnvFactory, probe: Env, tasks: Callable[[Split], Sequence[Task]]) -> None:
        self.name = name.rpartition(":")[2]
        self.make_env = make_env
        self.shape = SHAPES.get(name, Shape())
        self._probe = probe
        self._load = tasks
        self._loading = asyncio.Lock()
        self._splits: dict[Split, tuple[Sequence[Task], dict[str, Task]]] = {}
        self._contents: dict[str, int] = {}

    async def pick(self, options: Reset) -> Task:
        tasks, by_id = await self._split(options.split)
        if options.question_text is not None:
            return await self._asking(options)
        if options.task_id is None:
            return secrets.choice(tasks) if options.seed is None else tasks[options.seed % len(tasks)]
        if options.task_id not in by_id:
            raise Refused(f"The {options.split} split has no task {options.task_id!r:.60}. See /{self.name}/tasks.")
        task = by_id[options.task_id]
        return task if options.seed is None else replace(task, seed=options.seed)

    async def listing(self, split: Split) -> list[dict[str, Any]]:
        tasks, _ = await self._split(split)
        return [
            {key: getattr(task, key) for key in _LISTED} | {"split": split, "data": self._mask(task)} for task in tasks
        ]

    def metadata(self) -> dict[str, Any]:
        probe = self._probe
        about = inspect.cleandoc(type(probe).__doc__ or f"The {self.name} environment.")
        facts = {
            "protocol": PROTOCOL,
            "system": probe.system,
            "max_turns": probe.max_turns,
            "timeout": min(probe.timeout, LONGEST_TIMEOUT),
            "replies": defines(probe, "reply"),
            "whole_turns": isinstance(probe, WholeTurnEnv),
        }
        return {"name": self.name, "description": about, "version": version("drillyard"), "drillyard": facts}

    def schema(self) -> dict[str, Any]:
        fields = ["opening", "max_turns", "timeout", "task_tools", "tools", "tool_name", "result", "results", "error"]
        fields += ["solved", "reward_parts", "failure", *self.shape.fields]
        state = {"episode_id": {"type": ["string", "null"]}, "step_count": {"type": "integer"}}
        return {
            "action": (self.shape.action or ACTION).json_schema(),
            "observation": {"type": "object", "properties": {name: {} for name in fields}},
            "state": {"type": "object", "properties": state | {"done": {"type": "boolean"}}},
        }

    async def _asking(self, options: Reset) -> Task:
        """From either split, unless one is named."""
        wanted = str(options.question_text).split()
        for split in [options.split] if "split" in options.model_fields_set else get_args(Split):
            with suppress(Refused):  # It is empty.
                for task in (await self._split(split))[0]:
                    if str(task.data.get("question")).split() == wanted:
                        return task
        raise Refused(f"No task has the question {options.question_text!r:.100}.")

    async def _split(self, split: Split) -> tuple[Sequence[Task], dict[str, Task]]:
        if split not in self._splits:
            async with self._loading:
                try:
                    tasks = await asyncio.to_thread(self._load, split)
                except InputError as error:
                    raise Refused(str(error)) from None
                self._splits[split] = tasks, {task.id: task for task in tasks}
        return self._splits[split]

    def _mask(self, task: Task) -> dict[str, Any]:
        """A task's data may hold its answer. Equal data get equal numbers, which is all a check for leaks needs."""
        if not task.data:
            return {}
        content = json.dumps(task.data, sort_keys=True, default=repr)
        shown = {key: value for key, value in task.data.items() if key == "chat_template_kwargs"}
        return shown | {"content": self._contents.setdefault(content, len(self._contents))}

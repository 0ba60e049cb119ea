"""One turn of a logged conversation: make the calls that the assistant made, or make none."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from drillyard.core.call_shapes import attempts_a_call
from drillyard.core.episode import Message, Reply, Split, Task, ToolCall, Turn, text_of
from drillyard.core.errors import InputError
from drillyard.core.schema import arguments_of
from drillyard.core.textfile import user_path
from drillyard.envs.base import Response, Script, WholeTurnEnv
from drillyard.envs.calls.catalog import load_catalog
from drillyard.envs.calls.grading import credit
from drillyard.envs.tools import from_schema


class Calls(WholeTurnEnv):
    """`data` is a log. A tenth of its conversations are held out, unless `eval_data` is a log of those to hold out."""

    max_turns = 1
    solved = False

    def __init__(self, data: str | None = None, eval_data: str | None = None) -> None:
        if data is None and eval_data is None:
            raise InputError("calls needs a log: --set env_args.data=LOG.jsonl to train, or -e eval_data=LOG.jsonl.")
        self._load = partial(load_catalog, _path("data", data), _path("eval_data", eval_data))
        self._catalog, self._listed = self._load(current=False), False
        self._credit = 0.0
        self.tools = {}

    def tasks(self, split: Split) -> Sequence[Task]:
        if not self._listed:
            self._catalog, self._listed = self._load(current=True), True
        return self._catalog.tasks[split]

    def reset(self, task: Task) -> list[Message]:
        self._turn = self._catalog.turns[task.id]
        functions = (tool["function"] for tool in self._turn.conversation.tools)
        self.tools = {function["name"]: from_schema(function, _never_run) for function in functions}
        return list(self._turn.conversation.messages[: self._turn.place])

    async def respond(self, turn: Turn) -> Response:
        """A turn that is malformed in any part earns nothing."""
        calls, expected = turn.reply.calls, self._turn.expected
        readable = all(call.error is None and isinstance(call.arguments, dict) for call in calls)
        well_formed = readable and all(call.name in self.tools for call in calls)
        if not calls and attempts_a_call(turn.reply.text, self.tools):
            well_formed = False
        if well_formed and not (calls or expected):
            self._credit = float(not turn.cut or self._was_long(turn.reply.text))
        elif well_formed and not turn.cut:
            self._credit = credit(calls, expected, {name: tool.parameters for name, tool in self.tools.items()})
        self.done, self.solved = True, self._credit == 1
        return Response(messages=(), well_formed=well_formed)

    def _was_long(self, written: str) -> bool:
        """Whether the logged reply excuses one that the limit on tokens cut off."""
        return 0 < len(written) < 2 * len(text_of(self._turn.message))

    def reward(self) -> dict[str, float]:
        return {"overlap": self._credit / 2, "exact": self.solved / 2}

    def oracle(self) -> Script:
        logged = self._turn.message
        calls = tuple(
            ToolCall(name=call.name, arguments=_in_order(call.arguments, self.tools[call.name].parameters))
            for call in self._turn.expected
        )
        yield Reply(text=text_of(logged), calls=calls, reasoning=logged.get("reasoning_content", ""))


def _in_order(value: Any, schema: Any) -> Any:
    """Required fields, then the rest, each in the schema's order: `llama-server` allows a model no other."""
    if isinstance(value, list) and isinstance(schema, Mapping):
        return [_in_order(item, schema.get("items")) for item in value]
    if not (isinstance(value, dict) and isinstance(schema, Mapping)):
        return value
    fields, required = arguments_of(schema), schema.get("required") or ()
    keys = [*sorted(fields, key=lambda key: key not in required), *value]
    return {key: _in_order(value[key], fields.get(key)) for key in keys if key in value}


def _path(key: str, value: object) -> Path | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise InputError(f"{key} must be the path of a log, not {value!r:.60}.")
    return None if value is None else user_path(value).absolute()


def _never_run(arguments: dict[str, Any]) -> None:
    """A call is compared with the log, and not run."""

"""One episode under TRL's conventions: a row, an optional object whose methods are tools, and reward functions."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self

from drillyard.core.episode import Message, Reply, Split, Task, ToolCall, Turn, text_of
from drillyard.core.errors import InputError, RunError
from drillyard.core.verdict import as_solved
from drillyard.envs.base import Env, NoReward, Response, WholeTurnEnv, WrapperEnv
from drillyard.envs.main_thread import AlarmError
from drillyard.envs.schemas import check_calls
from drillyard.envs.tools import Tool, bind, from_schema
from drillyard.interop.trl.calls import SECONDS, accepted, settled
from drillyard.interop.trl.forms import completion_ids, extended, reply_text, result_text
from drillyard.interop.trl.pool import Pool
from drillyard.interop.trl.rewards import NOT_PASSED, Graded, Rewards, unused, verdict
from drillyard.interop.trl.splits import Tasks

_NOT_TOOLS = ("reset", "reward", "get_reward", "close", "done", "solved")
_PLAYERS = ("oracle", "novice", "random")


class TrlEnv(WrapperEnv):
    """With no `pool`, an episode is the row's prompt and one reply. An object that has `close` is used only once."""

    timeout = SECONDS
    _turns: Sequence[Turn] = ()
    _graded: Graded | None = None

    def __init__(self, pool: Pool | None, tasks: Tasks, rewards: Rewards) -> None:
        self.inner: Any = None
        self._give_back: Callable[[], None] | None = None
        if pool:
            self.inner, self._give_back = pool.take()
        self._tasks = tasks
        self._rewards = rewards
        self._noted: list[Turn] = []  # What can be seen from here, for when no rollout calls `review`.
        methods = [bind(self.inner, name) for name in tool_names(type(self.inner))]
        self.tools = {tool.name: replace(tool, run=partial(self._run, tool)) for tool in methods}
        limit = inspect.getattr_static(self.inner, "max_turns", None)
        self.max_turns = (limit if isinstance(limit, int) and limit > 0 else Env.max_turns) if methods else 1

    def tasks(self, split: Split) -> Sequence[Task]:
        if not self._tasks[split]:
            raise InputError(
                "train_dataset has too few different prompts to hold one out. "
                "Add rows, give an eval_dataset, or set eval.episodes = 0."
            )
        return self._tasks[split]

    def reset(self, task: Task) -> Any:
        self._row = task.data
        row = deepcopy(dict(task.data))
        if row.get("prompt") is None:
            row["prompt"] = [{"role": "user", "content": ""}]
        if row.get("seed") is None:
            row["seed"] = task.seed
        self._prompt = deepcopy(row["prompt"])
        if self.inner is not None:
            give_back, self._give_back = self._give_back, None  # One that cannot be reset may be broken for good.
            self._prompt = extended(self._prompt, settled(self.inner.reset(**accepted(self.inner.reset, row))))
            self._give_back = give_back
            if not (self._prompt if isinstance(self._prompt, str) else any(map(text_of, self._prompt))):
                raise RunError("there is no prompt: return one from reset, or give a train_dataset that has them")
            if row.get("tools") and not takes_tools(type(self.inner)):
                self.tools = {f["name"]: _shown_as(self.tools[f["name"]], f) for f in _functions(task)}
        elif isinstance(self._prompt, str):
            self.system = row.get("system") or ""
        return self._prompt if isinstance(self._prompt, str) else [{"content": ""} | m for m in self._prompt]

    def reply(self, text: str) -> None:
        self._noted.append(Turn(reply=Reply(text=text)))

    def malformed(self, error: str) -> None:
        self.done = not self.tools  # With no tools, what looks like a call is the completion.

    def grade(self, group: Sequence[Self]) -> None:
        graded = [Graded(keywords=member._keywords()) for member in group]
        self._rewards.grade(graded)
        for member, own in zip(group, graded, strict=True):
            # One that failed is tried again on its own thread, to which its environment may be tied.
            member._graded = None if own.error and group[1:] else own

    def reward(self) -> Any:
        if not self._rewards.functions:
            own = self._read("get_reward" if hasattr(type(self.inner), "get_reward") else "reward")
            self._judge()
            if own is None:
                failure = RunError if hasattr(self.inner, "get_reward") or hasattr(self.inner, "reward") else NoReward
                raise failure("the reward is None. The class needs a `reward` or `get_reward()`, or reward_funcs")
            return own
        if self._graded is None:
            self.grade([self])
        assert self._graded is not None
        if self._graded.error:
            raise self._graded.error
        parts, self.logged = self._graded.parts, self._graded.logged
        # TRL adds `get_reward`. It never reads `reward`, which the functions themselves usually return.
        if (own := verdict("get_reward", self._read("get_reward"))) is not None:
            parts[unused(type(self.inner).__name__, self._rewards.functions)] = own
        self._judge()
        if not parts:
            raise RunError("every reward function returned None")
        return parts

    def close(self) -> None:
        give_back, self._give_back = self._give_back, None
        if hasattr(self.inner, "close"):
            self._read("close")
        elif give_back:
            give_back()

    def review(self, turns: Sequence[Turn]) -> None:
        self._turns = turns

    def _keywords(self) -> dict[str, Any]:
        turns = self._turns or self._noted
        keywords = {column: value for column, value in self._row.items() if column not in NOT_PASSED}
        keywords |= {"prompts": self._prompt, "completions": self._completion(turns)}
        keywords = deepcopy(keywords) | {"completion_ids": completion_ids(turns)}
        return keywords if self.inner is None else keywords | {"environments": self.inner}

    def _judge(self) -> None:
        if (solved := self._read("solved")) is not None:
            self.solved = as_solved(solved)

    def _run(self, tool: Tool, /, **arguments: Any) -> str:
        try:
            value = settled(tool.run(**arguments))
        except AlarmError:
            raise
        except Exception as error:
            value = {"error": str(error)}
        text = result_text(value)
        call = ToolCall(name=tool.name, arguments=arguments)
        result = {"role": "tool", "name": tool.name, "content": text}
        self._noted.append(Turn(reply=Reply(calls=(call,)), results=(result,)))
        self.done = bool(self._read("done"))
        return text

    def _read(self, name: str) -> Any:
        """An attribute, a property or a method's result; None if there is no such member."""
        # Asked of the class first, so that an AttributeError inside a property is not taken for its absence.
        value = getattr(self.inner, name) if hasattr(type(self.inner), name) else getattr(self.inner, name, None)
        return settled(value() if callable(value) else value)

    def _completion(self, turns: Sequence[Turn]) -> str | list[Message]:
        """Text for a prompt that is text, else messages. Only where there are tools is a turn parsed, as in TRL."""
        written = "".join(turn.raw or reply_text(turn.reply) for turn in turns)
        if not turns or not (self.tools or turns[1:]):
            return written if isinstance(self._prompt, str) else [Reply(text=written).message()]
        if isinstance(self._prompt, str):
            return written
        messages = []
        for turn in turns:
            unreadable = any(call.error for call in turn.reply.calls)
            messages += [(Reply(text=turn.raw) if unreadable else turn.reply).message(), *turn.results]
        return messages


class ToolRows(TrlEnv, WholeTurnEnv):
    """Rows that have `tools`, and no class to run them. An episode is one turn, whose calls the reward reads."""

    def reset(self, task: Task) -> Any:
        self.tools = {function["name"]: from_schema(function, dict) for function in _functions(task)}
        return super().reset(task)

    async def respond(self, turn: Turn) -> Response:
        self._noted.append(turn)
        self.done = True
        try:
            check_calls([turn.reply.message()], [tool.schema() for tool in self.tools.values()])
        except ValueError:
            return Response(messages=(), well_formed=False)
        return Response(messages=(), well_formed=not any(call.error for call in turn.reply.calls))


def takes_tools(cls: Any) -> bool:
    """Whether `reset` names the column `tools`, which is then the class's own to read."""
    return "tools" in inspect.signature(cls.reset).parameters


def env_class(cls: type) -> type[TrlEnv]:
    """`TrlEnv` under the name of `cls`, with the scripted players that `cls` has."""

    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(self.inner, name)(*args)

    members = {name: forwarded(name) for name in _players(cls)}
    return type(cls.__name__, (TrlEnv,), members | {"__doc__": cls.__doc__})


def _players(cls: type) -> list[str]:
    return [name for name in _PLAYERS if inspect.isgeneratorfunction(getattr(cls, name, None))]


def tool_names(cls: type) -> list[str]:
    names = (name for name, _ in inspect.getmembers(cls, inspect.isfunction) if not name.startswith("_"))
    return [name for name in names if name not in (*_NOT_TOOLS, *_players(cls))]


def _functions(task: Task) -> list[dict[str, Any]]:
    return [tool["function"] for tool in task.data.get("tools") or ()]


def _shown_as(method: Tool, function: dict[str, Any]) -> Tool:
    return replace(from_schema(function, method.run), cast=method.cast)

"""A user's own agent loop as an environment: `function(task, base_url)` calls a model there, and returns the reward.

Each of its requests is a turn of the episode. So it plays with any policy, and through the one episode loop.
"""

import asyncio
import inspect
import json
import secrets
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from drillyard.core.background import event_loop
from drillyard.core.episode import Message, Reply, Split, Stop, Task, Turn, text_of
from drillyard.core.errors import RunError
from drillyard.core.verdict import as_solved
from drillyard.envs.base import NoReward, Response
from drillyard.envs.main_thread import without_alarms
from drillyard.envs.requests import Answer, Requester
from drillyard.envs.tools import from_schema
from drillyard.interop.openai.chat import assistant_message, is_runnable
from drillyard.interop.openai.errors import ApiError
from drillyard.interop.openai.request import ChatRequest
from drillyard.interop.openai.server import create_app
from drillyard.interop.openenv.server.app import create_server, listen
from drillyard.interop.trl.calls import SECONDS
from drillyard.interop.trl.splits import Tasks

# Once an episode is out of turns or tokens, this many requests get an empty answer, so that the agent can end.
_EMPTY_ANSWERS = 25

_Call = tuple[ChatRequest, asyncio.Future[Turn]]

_playing: dict[str, "FunctionAgent"] = {}
_spare_places: list[str] = []


class FunctionAgent(Requester):
    timeout = SECONDS

    def __init__(self, function: Callable[..., Any], tasks: Tasks) -> None:
        self.tools = {}
        self._function, self._tasks = function, tasks
        self._place = secrets.token_urlsafe(16)
        self._calls: asyncio.Queue[_Call | None] = asyncio.Queue()
        self._call: _Call | None = None
        self._returned: Future[Any] = Future()

    def tasks(self, split: Split) -> Sequence[Task]:
        return self._tasks[split]

    async def reset(self, task: Task) -> list[Message]:
        self._loop = asyncio.get_running_loop()
        _playing[self._place] = self
        url = f"http://127.0.0.1:{_port()}/{self._place}/v1"
        threading.Thread(target=self._run, args=(task, url), name="drillyard-agent", daemon=True).start()
        if (request := await self._next()) is None:
            raise RunError(f"the agent returned {self._returned.result()!r:.40} without calling the model at base_url")
        return request.messages

    async def respond(self, turn: Turn) -> Response:
        assert self._call is not None
        request = self._call[0]
        sound = is_runnable(turn, request) and bool(turn.reply.calls or not self.options.required)
        whole = not (isinstance(turn, Answer) and turn.trimmed) and self.options.trim(turn.reply) == turn.reply
        self._answer(turn)
        if (following := await self._next()) is None:
            return Response(messages=(), well_formed=sound)
        known = [*request.messages, assistant_message(turn, request)]
        old, new = following.messages[: len(known)], following.messages[len(known) :]
        if whole and new and following.offered() == request.offered() and _gist(old) == _gist(known):
            return Response(messages=tuple(new), well_formed=sound)
        return Response(messages=tuple(following.messages), well_formed=sound, restarts=True)

    async def refuse(self, why: Stop) -> tuple[Message, ...]:
        if self._call and not self._call[1].done():
            self._call[1].set_exception(ApiError.of(why))
        following = await self._next()
        return tuple(following.messages) if following else ()

    async def reward(self) -> Any:
        for _ in range(_EMPTY_ANSWERS):
            if self._call is not None:
                self._answer(Turn(reply=Reply(), cut=True))
                await self._next()
        if not self.done:
            raise RunError(f"the agent went on calling the model {_EMPTY_ANSWERS} times after the episode's limit")
        if (value := self._returned.result()) is None:
            raise NoReward("the agent returned None, and not a reward")
        if isinstance(value, Mapping) and "solved" in value:
            self.solved = as_solved(value["solved"])
            return {name: part for name, part in value.items() if name != "solved"} or float(self.solved)
        return value

    async def close(self) -> None:
        _playing.pop(self._place, None)
        for call in filter(None, [self._call, *(self._calls.get_nowait() for _ in range(self._calls.qsize()))]):
            if not call[1].done():
                call[1].set_exception(ApiError("The episode is over.", 404))

    async def ask(self, request: ChatRequest) -> Turn:
        """On the episode's loop. Requests made at once take turns."""
        if self._place not in _playing:
            raise ApiError("The episode is over.", 404)
        if request.temperature is not None:
            # The trainer scores every token at one temperature, and at 0 a group's episodes would all be the same.
            warnings.warn(
                "The agent's requests set a temperature. Training samples at grpo.temperature in its place, and "
                "evaluation at eval.temperature (--temperature in `drillyard eval`). Set the latter to the agent's own "
                "to measure the agent as it will run.",
                stacklevel=1,
            )
        self._calls.put_nowait((request, answer := self._loop.create_future()))
        return await answer

    def _run(self, task: Task, url: str) -> None:
        def play() -> Any:
            value = self._function(task, url)
            return asyncio.run(value) if inspect.iscoroutine(value) else value

        try:
            self._returned.set_result(without_alarms(play))
        except BaseException as error:
            self._returned.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._calls.put_nowait, None)

    async def _next(self) -> ChatRequest | None:
        """None once the function has returned."""
        self._call = await self._calls.get()
        while self._call and self._call[1].cancelled():  # Its client has hung up.
            self._call = await self._calls.get()
        if self._call is None:
            self.done = True
            return None
        request = self._call[0]
        self.options = request.options()
        functions = (tool["function"] for tool in request.offered())
        self.tools = {function["name"]: from_schema(function, run=dict) for function in functions}
        return request

    def _answer(self, turn: Turn) -> None:
        if self._call and not self._call[1].done():
            self._call[1].set_result(turn)


@contextmanager
def reusable_url(base_url: str) -> Iterator[str]:
    """Another URL of the same episode, which later episodes get too once this block has ended."""
    place = base_url.split("/")[-2]
    try:
        spare = _spare_places.pop()
    except IndexError:
        spare = secrets.token_urlsafe(16)
    _playing[spare] = _playing[place]
    try:
        yield base_url.replace(place, spare)
    finally:
        del _playing[spare]
        _spare_places.append(spare)


def _gist(messages: Sequence[Message]) -> list[object]:
    """What stays the same when a client stores a message in its own types and sends it back."""

    def call(function: Mapping[str, Any]) -> object:
        with suppress(TypeError, ValueError):
            return function.get("name"), json.loads(function.get("arguments", ""))
        return function.get("name"), function.get("arguments")

    return [
        (m["role"], text_of(m).strip(), [call(c.get("function", c)) for c in m.get("tool_calls") or ()])
        for m in messages
    ]


async def _route(place: str, request: ChatRequest) -> Turn:
    if (agent := _playing.get(place)) is None:
        raise ApiError("The episode is over.", 404)
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(agent.ask(request), agent._loop))


@cache
def _port() -> int:
    """One loopback server for all episodes, each under a path that cannot be guessed."""
    listener, server = listen("127.0.0.1", 0), create_server(create_app("drillyard", _route, prefix="/{place}"))
    asyncio.run_coroutine_threadsafe(server.serve([listener]), event_loop("agents"))
    return listener.getsockname()[1]

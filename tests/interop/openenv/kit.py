"""Servers on loopback, each on a thread of the test's process, and plain clients for them."""

import asyncio
import json
import threading
import time

import httpx
from websockets.sync.client import connect

from drillyard import Env, tool
from drillyard.core.episode import Reply, ToolCall, Turn
from drillyard.interop.openenv.server.app import create_app, create_server, listen
from drillyard.interop.openenv.server.catalogue import Catalogue
from drillyard.interop.openenv.server.sessions import SessionPool
from drillyard.interop.sources import BUILT_IN, Source
from drillyard.rollout.loop import Rollout

SELF_CONTAINED = [name for name in BUILT_IN if name != "calls"]  # That one needs a log.


class Tally(Env):
    """Add up to the seed."""

    max_turns = 4
    living = set()  # noqa: RUF012

    def reset(self, task):
        self.goal, self.total = task.seed, 0
        self.living.add(self)
        return "Add."

    @tool
    def add(self, amount: int) -> str:
        """Add to the total."""
        if amount == 13:
            raise OSError("unlucky")
        self.total += amount
        self.done = self.solved = self.total == self.goal
        return f"{self.goal}:{self.total}"

    @tool(timeout=0.1)
    async def echo(self, text: str, delay: float = 0.0) -> str:
        """Say it back."""
        await asyncio.sleep(delay)
        return text

    def reward(self):
        return None if self.total < 0 else float(self.solved)

    def close(self):
        self.living.discard(self)


class Host:
    """Runs a uvicorn server. `url` is known at once, and connections wait until it is up."""

    def __init__(self, server, port=0):
        self.server, self._listener = server, listen("127.0.0.1", port)
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, verify=False)
        self._thread = threading.Thread(target=server.run, args=([self._listener],), daemon=True)
        self._thread.start()
        eventually(lambda: server.started)

    def stop(self):
        self.http.close()
        self.server.should_exit = True
        self._thread.join(20)
        assert not self._thread.is_alive()

    def socket(self, query="", **options):
        return connect(f"ws://127.0.0.1:{self.port}/ws{query}", proxy=None, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def serve(env=Tally, *, sessions=64, idle=60, token="", port=0, **arguments):
    source = Source(env, arguments)
    seats = SessionPool(Catalogue(source.name, source.make_env, source.probe, source.tasks), sessions, idle)
    host = Host(create_server(create_app(seats, token)), port)
    host.seats = seats
    return host


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def ask(socket, kind, **data):
    socket.send(json.dumps({"type": kind, "data": data}))
    return json.loads(socket.recv(20))["data"]


def step(socket, action):
    return ask(socket, "step", **action)


def call(name, **arguments):
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}


def calling(name, **arguments):
    return Reply(calls=(ToolCall(name=name, arguments=arguments),))


class Moves:
    """A policy that gives these replies in every episode. A function among them is called for its reply."""

    def __init__(self, *moves):
        self._moves = moves

    def join(self, session, seed):
        return Moves(*self._moves)

    async def act(self, messages):
        move, *self._moves = self._moves
        return Turn(reply=move() if callable(move) else move)


def play(env, *moves, seeds=(5,), **arguments):
    """An episode of the task with each seed, all at once."""
    source = env if isinstance(env, Source) else Source(env, arguments)
    tasks = source.tasks("train")
    rollout = Rollout(make_env=source.make_env, policy=Moves(*moves), max_turns=len(moves))
    return rollout.episodes([(tasks[seed], 0) for seed in seeds])


def results(episode):
    return [message["content"] for turn in episode.turns for message in turn.results]

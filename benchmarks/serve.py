"""Steps a second of `drillyard serve` and of openenv's own server, on loopback, with the same trivial environment.

Every session holds a running total. Each answer is checked against the session's own seed and total, so an answer
that reaches the wrong session, or state that two sessions share, counts as cross-talk.

Drillyard's environment is a tool, sync or async. openenv's is written three ways: `sync` and `async` take a plain
action, which is its fastest form, and `tool` is an MCP environment, which takes the very messages that ours does.

    python benchmarks/serve.py [--sessions 256] [--steps 40] [--rounds 3] [--json]
"""

import argparse
import json
import math
import os
import selectors
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from itertools import product
from typing import Any

import psutil
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from drillyard import Env, Task, tool

SERVERS = ("drillyard", "openenv")
KINDS = {"sync": "Tally", "async": "AsyncTally", "tool": "Tally"}
TOOL_SHARE = 0.1  # Of the steps, for both servers: openenv takes milliseconds over each.
PATIENCE = 120


class Tally(Env):
    max_turns = 10**9

    def reset(self, task: Task) -> str:
        self.seed, self.total = task.seed, 0
        return "Add."

    @tool
    def add(self, amount: int) -> str:
        """Add to the total."""
        self.total += amount
        return f"{self.seed}:{self.total}"

    def reward(self) -> float:
        return 0.0


class AsyncTally(Tally):
    async def add(self, amount: int) -> str:
        return super().add(amount)


def serve_with_openenv(kind: str, port: int, sessions: int) -> None:
    import uvicorn
    from fastmcp import FastMCP
    from openenv.core.env_server import Action, Environment, Observation, State, create_app
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

    class Add(Action):
        amount: int

    class Total(Observation):
        result: str

    class Plain(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed: int = 0) -> Total:
            self.seed, self.total = seed, 0
            return Total(result="Add.")

        def step(self, action: Add) -> Total:
            self.total += action.amount
            return Total(result=f"{self.seed}:{self.total}")

    class AsyncPlain(Plain):
        async def step_async(self, action: Add) -> Total:
            return self.step(action)

    class Tools(MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state, reset, _step_impl = State(), Plain.reset, None

        def __init__(self) -> None:
            super().__init__(FastMCP("tally", tools=[self.add]))

        def add(self, amount: int) -> str:
            self.total += amount
            return f"{self.seed}:{self.total}"

    forms = {
        "sync": (Plain, Add, Total),
        "async": (AsyncPlain, Add, Total),
        "tool": (Tools, CallToolAction, CallToolObservation),
    }
    app = create_app(*forms[kind], max_concurrent_envs=sessions)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


@contextmanager
def running(server: str, kind: str, sessions: int) -> Iterator[tuple[int, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    if server == "drillyard":
        words = ["-m", "drillyard", "serve", f"{__file__}:{KINDS[kind]}", "--port", port, "--max-sessions", sessions]
    else:
        words = [__file__, "--be-openenv", kind, port, "--sessions", sessions]
    process = subprocess.Popen([sys.executable, *map(str, words)], env=os.environ | {"DRILLYARD_TOKEN": ""})
    try:
        deadline = time.monotonic() + PATIENCE
        while not _listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"The {server} server did not start.")
            time.sleep(0.1)
        yield port, psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Client:
    """One session, with no event loop and no compression, so that the client costs little and the same for both."""

    def __init__(self, server: str, kind: str, port: int, seed: int) -> None:
        self.calls_tools = server == "drillyard" or kind == "tool"
        self.server, self.seed, self.total, self.steps = server, seed, 0, 0
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE)
        self.protocol = ClientProtocol(parse_uri(f"ws://127.0.0.1:{port}/ws"))
        self.protocol.send_request(self.protocol.connect())
        self._flush()

    def reset(self) -> None:
        self.receive()
        self.send({"type": "reset", "data": {"seed": self.seed}})

    def await_reset(self) -> None:
        while not (answers := self.receive()):
            pass
        assert answers[0]["type"] == "observation", answers

    def step(self) -> None:
        self.steps += 1
        self.total += self.seed + self.steps
        action: dict[str, Any] = {"amount": self.seed + self.steps}
        if self.calls_tools:
            action = {"type": "call_tool", "tool_name": "add", "arguments": action}
        self.send({"type": "step", "data": action})

    def send(self, message: dict[str, Any]) -> None:
        self.protocol.send_text(json.dumps(message).encode())
        self._flush()

    def receive(self) -> list[dict[str, Any]]:
        if not (data := self.socket.recv(65536)):
            raise SystemExit(f"The {self.server} server dropped session {self.seed}.")
        self.protocol.receive_data(data)
        self._flush()
        events = self.protocol.events_received()
        return [json.loads(e.data) for e in events if isinstance(e, Frame) and e.opcode is Opcode.TEXT]

    def is_mine(self, answer: dict[str, Any]) -> bool:
        result = answer["data"]["observation"]["result"]
        return (result if isinstance(result, str) else result["data"]) == f"{self.seed}:{self.total}"

    def close(self) -> None:
        self.send({"type": "close"})

    def await_close(self) -> None:
        self.socket.recv(65536)  # The server's goodbye: the session is free.
        self.socket.close()

    def _flush(self) -> None:
        for data in self.protocol.data_to_send():
            self.socket.sendall(data)


def measure(server: str, kind: str, port: int, process: psutil.Process, sessions: int, steps: int) -> dict[str, float]:
    clients = [Client(server, kind, port, seed) for seed in range(sessions)]
    for action, client in product((Client.reset, Client.await_reset), clients):
        action(client)
    cross_talk, cpu, began = 0, sum(process.cpu_times()[:2]), time.perf_counter()
    with selectors.DefaultSelector() as waiting:
        for client in clients:
            waiting.register(client.socket, selectors.EVENT_READ, client)
            client.step()
        while waiting.get_map():
            if not (ready := waiting.select(PATIENCE)):
                raise SystemExit(f"The {server} server stopped answering.")
            for key, _ in ready:
                client = key.data
                for answer in client.receive():
                    cross_talk += not client.is_mine(answer)
                    if client.steps < steps:
                        client.step()
                    else:
                        waiting.unregister(client.socket)
    seconds, cpu = time.perf_counter() - began, sum(process.cpu_times()[:2]) - cpu
    for action, client in product((Client.close, Client.await_close), clients):
        action(client)
    count = sessions * steps
    return {"steps_per_second": count / seconds, "cpu_us_per_step": 1e6 * cpu / count, "cross_talk": cross_talk}


def compare(kind: str, sessions: int, steps: int, rounds: int) -> dict[str, Any]:
    """The servers take turns, so that other load on the machine falls on both. Figures are medians."""
    steps = math.ceil(steps * TOOL_SHARE) if kind == "tool" else steps
    with ExitStack() as stack:
        up = {server: stack.enter_context(running(server, kind, sessions)) for server in SERVERS}
        runs = [{name: measure(name, kind, *up[name], sessions, steps) for name in SERVERS} for _ in range(rounds)]
    found: dict[str, Any] = {
        server: {key: statistics.median(run[server][key] for run in runs) for key in runs[0][server]}
        | {"cross_talk": sum(run[server]["cross_talk"] for run in runs)}
        for server in SERVERS
    }
    return found | {"ratio": found["drillyard"]["steps_per_second"] / found["openenv"]["steps_per_second"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("sessions", 256), ("steps", 40), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--be-openenv", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.be_openenv:
        return serve_with_openenv(args.be_openenv[0], int(args.be_openenv[1]), args.sessions)
    found = {kind: compare(kind, args.sessions, args.steps, args.rounds) for kind in KINDS}
    if args.json:
        setting = {key: getattr(args, key) for key in ("sessions", "steps", "rounds")} | {"openenv": version("openenv")}
        print(json.dumps(setting | found, indent=2))
    else:
        for kind, result in found.items():
            print(f"{kind}, {args.sessions} sessions, openenv {version('openenv')}: {result['ratio']:.2f}x")
            for server in SERVERS:
                line = "{steps_per_second:8,.0f} steps/s {cpu_us_per_step:5.0f} us of CPU a step, {cross_talk} crossed"
                print(f"  {server:10}{line.format(**result[server])}")
    return sys.exit(any(result[server]["cross_talk"] for result in found.values() for server in SERVERS))


if __name__ == "__main__":
    main()

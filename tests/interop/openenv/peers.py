"""Environments written for openenv, and served by its own `create_app`."""

import threading
import time
from random import Random
from typing import Literal

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

from tests.interop.openenv.kit import Host


class Seen(Observation):
    text: str
    solved: bool = False


class Move(Action):
    """Add to the total, or stop."""

    kind: Literal["add", "stop"]
    amount: int = 0


class Say(Action):
    message: str


class Plain(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    action, observation, state = Move, Seen, State()


class Adder(Plain):
    """Like most, it takes steps without a reset. `steps` holds what every instance was asked to add."""

    goal, total, final_only, steps = None, 0, False, []

    def reset(self, seed=0, final_only=False):
        self.goal, self.total, self.final_only = seed, 0, final_only
        return Seen(text=f"Reach {seed}.")

    def step(self, action):
        self.steps.append((self.goal, action.amount))
        if action.amount == 13:
            raise OSError("unlucky")
        if action.amount == 99:
            time.sleep(1.0)
        self.total += action.amount
        solved = self.total == self.goal
        done = solved or action.kind == "stop"
        reward = float(solved) if done else None if self.final_only else -0.25
        reward = None if action.amount == -1 else reward
        return Seen(text=f"Total {self.total}", solved=solved, done=done, reward=reward)


class Letters(Plain):
    """Two messages, each paid its share of lower-case letters. Every observation is the whole transcript."""

    action = Say

    def reset(self, seed=0):
        self.lines = [f"Go {seed}"]
        return Seen(text=self.lines[0])

    def step(self, action):
        self.lines.append(f"Heard {len(self.lines)}")
        share = sum("a" <= letter <= "z" for letter in action.message) / max(len(action.message), 1)
        return Seen(text="\n".join(self.lines), done=len(self.lines) == 3, reward=share / 2)


class Unseeded(Letters):
    resets, _lock = 0, threading.Lock()

    def reset(self):
        with self._lock:
            Unseeded.resets += 1
            return super().reset(Unseeded.resets)


class Picker(MCPEnvironment):
    """One call of `pick`, paid by how near it is to the digit shown."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    action, observation, state = CallToolAction, CallToolObservation, State()

    def __init__(self):
        tools = FastMCP("picker")
        self.picked = None

        @tools.tool
        def pick(digit: int) -> str:
            """Pick a digit."""
            if digit < 0:
                raise ValueError("too low")
            self.picked = digit
            return f"Picked {digit}"

        super().__init__(tools)

    def reset(self, seed=0):
        self.digit = Random(seed).randrange(10)
        return Observation(metadata={"prompt": f"Pick {self.digit}"})

    async def step_async(self, action):
        seen = await super().step_async(action)
        if self.picked is not None:
            seen.done, seen.reward = True, self.pay()
        return seen

    def pay(self):
        return 1 / (1 + abs(self.picked - self.digit))

    def _step_impl(self, action):
        raise NotImplementedError


class Unpaid(Picker):
    def pay(self):
        return None


def peer(env, *, sessions=None, port=0, **config):
    """`living` counts the instances that the server has made and not yet closed."""

    class Counted(env):
        living = 0

        def __init__(self):
            super().__init__()
            Counted.living += 1

        def close(self):
            super().close()
            Counted.living -= 1

    app = create_app(Counted, env.action, env.observation, max_concurrent_envs=sessions)
    Counted.living = 0
    host = Host(uvicorn.Server(uvicorn.Config(app, log_level="critical", **config)), port)
    host.env = Counted
    return host

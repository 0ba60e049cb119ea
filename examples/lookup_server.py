"""A look-up environment behind a URL, written with OpenEnv alone (pip install openenv).

python examples/lookup_server.py &
drillyard train examples/lookup.toml --set env=http://127.0.0.1:8123
"""

from random import Random

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Lockers(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("lockers")

        @tools.tool
        def get_code(locker: int) -> str:
            """Look up a locker's code."""
            return f"The code is {self.code}." if locker == self.locker else "That locker is not yours."

        @tools.tool
        def unlock(code: int) -> str:
            """Type a code. There is one try."""
            self.typed = code
            return "It opens." if code == self.code else "It stays shut."

        super().__init__(tools)

    def reset(self, seed=0):
        rng = Random(seed)
        held_out = seed >= 1_000_000  # Those are the seeds of Drillyard's held-out tasks. They get the odd codes.
        self.locker, self.code, self.typed = rng.randrange(1, 100), rng.randrange(1000 + held_out, 10_000, 2), None
        return Observation(metadata={"prompt": f"Your bag is in locker {self.locker}. Get it out."})

    async def step_async(self, action):
        seen = await super().step_async(action)
        if isinstance(action, CallToolAction):
            seen.done, seen.reward = self.typed is not None, float(self.typed == self.code)
        return seen

    def _step_impl(self, action):
        raise NotImplementedError("Every action is a tool call.")


if __name__ == "__main__":
    app = create_app(Lockers, CallToolAction, CallToolObservation, max_concurrent_envs=64)
    uvicorn.run(app, port=8123, log_level="warning")

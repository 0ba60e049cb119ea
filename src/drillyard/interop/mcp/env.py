"""An episode with a server's tools. MCP has no tasks or rewards, so those are rows and functions, as for TRL."""

import json
import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import ValidationError

from drillyard.core.episode import Task
from drillyard.core.errors import InputError, RunError, suggest
from drillyard.core.images import mark
from drillyard.core.settings import explain
from drillyard.envs.configured import EnvFactory
from drillyard.envs.tools import BadCall, from_schema
from drillyard.interop.mcp.connection import Connection
from drillyard.interop.mcp.settings import McpSettings
from drillyard.interop.trl.calls import SECONDS
from drillyard.interop.trl.env import TrlEnv
from drillyard.interop.trl.inputs import TrlInputs
from drillyard.interop.trl.rewards import Rewards
from drillyard.interop.trl.splits import Tasks


def factory(arguments: Mapping[str, Any], trl: TrlInputs) -> EnvFactory:
    """Raises `InputError` unless the server answers."""
    try:
        settings = McpSettings.model_validate(dict(arguments))
    except ValidationError as error:
        raise InputError(f"env_args of mcp: {explain(error)}") from None
    tasks, rewards = trl.graded_prompts()
    return partial(McpEnv, Server(settings), tasks, rewards)


class Server:
    """`functions` are the schemas of the tools that the model is offered."""

    def __init__(self, settings: McpSettings) -> None:
        self.settings = settings
        self._shared: Connection | None = None
        self._lock = threading.Lock()
        connection = self.connect()
        try:
            listed = {tool["name"]: tool for tool in connection.tools()}
        except RunError as error:
            raise InputError(str(error)) from None
        self.release(connection)
        if unknown := [name for name in settings.tools if name not in listed]:
            raise InputError(
                f"env_args.tools: the MCP server has no tool {unknown[0]!r}. {suggest(unknown[0], listed)}"
            )
        if not listed:
            raise InputError("The MCP server lists no tools.")
        self.functions = [
            {
                "name": name,
                "description": listed[name].get("description", ""),
                "parameters": listed[name]["inputSchema"],
            }
            for name in settings.tools or listed
        ]

    def connect(self) -> Connection:
        """A session for one episode. The shared one is replaced if it was lost."""
        if self.settings.isolate:
            return Connection(self.settings)
        with self._lock:
            if self._shared is None or self._shared.closed:
                self._shared = Connection(self.settings)
                weakref.finalize(self, self._shared.stop)
            return self._shared

    def release(self, connection: Connection) -> None:
        if self.settings.isolate:
            connection.close()


class McpEnv(TrlEnv):
    """A plain reply ends it. Reward functions get it among their `environments`, and may `call` the server."""

    _connection: Connection | None = None

    def __init__(self, server: Server, tasks: Tasks, rewards: Rewards) -> None:
        super().__init__(None, tasks, rewards)
        self._server = server
        self.max_turns, self.timeout = server.settings.max_turns, SECONDS + server.settings.timeout
        self.tools = {f["name"]: from_schema(f, partial(self.call, f["name"])) for f in server.functions}

    def reset(self, task: Task) -> Any:
        self._connection = self._server.connect()
        self._connection.tools()
        opening = super().reset(task)
        self.system = self.system or self._server.settings.system
        if isinstance(self._prompt, str):  # So that completions are messages, which have the calls and their results.
            self._prompt = [{"role": "user", "content": self._prompt}]
        return opening

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        assert self._connection is not None
        try:
            json.dumps(arguments, ensure_ascii=False).encode()
        except UnicodeError:  # A lone surrogate would end the session, for every episode that shares it.
            raise BadCall("arguments are not valid JSON") from None
        result = self._connection.call(name, arguments)
        text = "\n".join(map(_text, result["content"]))
        if not text and "structuredContent" in result:
            text = json.dumps(result["structuredContent"], ensure_ascii=False)
        return f"Error: {text}" if result.get("isError") and not text.startswith("Error") else text

    def close(self) -> None:
        if self._connection:
            self._server.release(self._connection)

    def _keywords(self) -> dict[str, Any]:
        return super()._keywords() | {"environments": self}


def _text(block: Mapping[str, Any]) -> str:
    if block["type"] == "image":
        return mark(f"data:{block['mimeType']};base64,{block['data']}")
    held = block.get("resource", block)
    return held.get("text", f"[{held.get('uri', block['type'])}]")

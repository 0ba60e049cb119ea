"""`/ws`: a session for each WebSocket, with one answer to each message."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from drillyard.interop.openenv.server import mcp
from drillyard.interop.openenv.server.sessions import SessionPool
from drillyard.interop.openenv.wire import Refused, read_object, read_reset

_encode = json.JSONEncoder(default=str).encode


async def attend(pool: SessionPool, socket: WebSocket) -> None:
    await socket.accept()
    key = None
    try:
        key = await _sit(pool, socket.query_params.get("session_id"))
        why = f"idle for over {pool.idle_seconds:g} s, or closed through /mcp"
        pool.hang_ups[key] = partial(_hang_up, socket, why)
        await _converse(pool, key, socket)
    except Refused as error:
        with suppress(WebSocketDisconnect, RuntimeError):
            await socket.send_text(_encode(_error(error)))
    except (WebSocketDisconnect, RuntimeError):  # The second is Starlette's word for a socket that we closed.
        pass
    finally:
        if key is not None:
            pool.hang_ups.pop(key, None)
            await pool.release(key)
        await _hang_up(socket)


async def _sit(pool: SessionPool, made: str | None) -> str:
    """OpenEnv's MCP client makes its session through `/mcp`, and then names it here."""
    if made is None:
        return await pool.take()
    if made not in pool or made in pool.hang_ups:
        raise Refused(f"Session {made!r:.60} is unknown, or has a WebSocket already.", "SESSION_ERROR")
    return made


async def _converse(pool: SessionPool, key: str, socket: WebSocket) -> None:
    session = pool.find(key)
    while (event := await socket.receive())["type"] == "websocket.receive":
        try:
            if event.get("text") is None:
                raise Refused("Send JSON in a text frame, not a binary one.", "INVALID_JSON")
            message = read_object(event["text"])
            kind, data = message.get("type"), message.get("data")
            if not isinstance(data := {} if data is None else data, dict):
                raise Refused("data must be a JSON object.")
            if kind == "step":
                answer = {"type": "observation", "data": await session.step(data)}
            elif kind == "reset":
                answer = {"type": "observation", "data": await session.reset(read_reset(data))}
            elif kind == "state":
                answer = {"type": "state", "data": session.state()}
            elif kind == "mcp":
                answer = {"type": "mcp", "data": await mcp.answer(pool, data, key)}
            elif kind == "close":
                return
            else:
                raise Refused(f"No message type {kind!r:.60}. Send reset, step, state, mcp or close.", "UNKNOWN_TYPE")
        except Refused as error:
            answer = _error(error)
        await socket.send({"type": "websocket.send", "text": _encode(answer)})


async def _hang_up(socket: WebSocket, why: str = "") -> None:
    with suppress(WebSocketDisconnect, RuntimeError):
        await socket.close(reason=why)


def _error(error: Refused) -> dict[str, Any]:
    return {"type": "error", "data": {"message": str(error), "code": error.code}}

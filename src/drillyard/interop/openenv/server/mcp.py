"""OpenEnv's JSON-RPC at `/mcp`: its sessions, `tools/list` and `tools/call`."""

from typing import Any

from drillyard.interop.openenv.server.session import ServerSession
from drillyard.interop.openenv.server.sessions import SessionPool
from drillyard.interop.openenv.wire import Refused

_PARSE_ERROR, _INVALID_REQUEST, _NO_METHOD, _INVALID_PARAMS, _SERVER_ERROR = -32700, -32600, -32601, -32602, -32000
_METHODS = ("tools/list", "tools/call", "openenv/session/create", "openenv/session/close")


async def answer(pool: SessionPool, request: dict[str, Any], key: str | None) -> dict[str, Any]:
    """`key` is the session to use if the request names none."""
    method, params, number = request.get("method"), request.get("params", {}), request.get("id")
    if request.get("jsonrpc") != "2.0" or not isinstance(method, str) or not isinstance(params, dict):
        return _error(number, _INVALID_REQUEST, 'A request needs "jsonrpc": "2.0", a method and an object of params.')
    if method not in _METHODS:
        return _error(number, _NO_METHOD, f"No method {method!r:.60}. Choose from: {', '.join(_METHODS)}.")
    try:
        return {"jsonrpc": "2.0", "id": number, "result": await _result(pool, method, params, key)}
    except Refused as error:
        return _error(number, _INVALID_PARAMS if error.code == "VALIDATION_ERROR" else _SERVER_ERROR, str(error))


def unreadable(error: Refused) -> dict[str, Any]:
    return _error(None, _PARSE_ERROR, str(error))


async def _result(pool: SessionPool, method: str, params: dict[str, Any], key: str | None) -> dict[str, Any]:
    named = params.get("session_id")
    if method == "openenv/session/create":
        return {"session_id": await pool.take()}
    if method == "openenv/session/close":
        if not isinstance(named, str):
            raise Refused("session_id is needed.")
        await pool.release(named)
        return {"session_id": named, "closed": True}
    if method == "tools/list":
        session = pool.find(named or key) if named or key in pool else ServerSession(pool.catalogue)
        tools = (await session.step({"type": "list_tools"}))["observation"]["tools"]
        return {
            "tools": [
                {"name": t["name"], "description": t["description"], "inputSchema": t["input_schema"]} for t in tools
            ]
        }
    action = {"type": "call_tool", "tool_name": params.get("name"), "arguments": params.get("arguments", {})}
    step = await pool.find(named or key).step(action)
    text, failed = step["observation"]["result"], bool(step["observation"]["error"])
    return {"content": [{"type": "text", "text": text}], "data": text, "isError": failed} | step


def _error(number: Any, code: int, message: str) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": number, "error": {"code": code, "message": message}}

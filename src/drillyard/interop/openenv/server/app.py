"""The OpenEnv server: its routes, and running it."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response, WebSocket

from drillyard.core.errors import InputError
from drillyard.interop.openenv.server import mcp, sockets
from drillyard.interop.openenv.server.arrival import TimedProtocol
from drillyard.interop.openenv.server.bodies import Bodies
from drillyard.interop.openenv.server.guard import Guard
from drillyard.interop.openenv.server.sessions import SessionPool
from drillyard.interop.openenv.wire import MAX_MESSAGE_BYTES, Refused, Reset, read_reset

_STATUS = {"INVALID_JSON": 400, "TIMEOUT": 408, "TOO_LARGE": 413, "VALIDATION_ERROR": 422, "CAPACITY_REACHED": 503}
_STEP = {"properties": {"action": {"type": "object"}, "episode_id": {"type": "string"}}, "required": ["action"]}


def create_app(pool: SessionPool, token: str = "", *, loopback: bool = True) -> FastAPI:
    catalogue, bodies = pool.catalogue, Bodies(pool.capacity)
    metadata, schema = catalogue.metadata(), catalogue.schema()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(pool.sweep())
        yield
        sweeper.cancel()
        await pool.release_all()

    # The version is that of OpenEnv's HTTP interface.
    app = FastAPI(title=catalogue.name, version="1.0.0", lifespan=lifespan, redoc_url=None)
    app.add_middleware(Guard, token=token, loopback=loopback)

    @app.exception_handler(Refused)
    async def refused(_: Request, error: Refused) -> Response:
        response = _json({"detail": str(error), "code": error.code}, _STATUS.get(error.code, 409))
        if error.code in ("TIMEOUT", "CAPACITY_REACHED"):
            response.headers["Connection"] = "close"
        return response

    @app.websocket("/ws")
    async def session(websocket: WebSocket) -> None:
        await sockets.attend(pool, websocket)

    @app.get("/")
    async def home() -> Response:
        limits = {"sessions": pool.capacity, "idle_seconds": pool.idle_seconds, "message_bytes": MAX_MESSAGE_BYTES}
        return _json({"name": catalogue.name, "protocol": "OpenEnv", "sessions": len(pool), "limits": limits})

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "healthy"})

    @app.get("/metadata")
    async def describe() -> Response:
        return _json(metadata)

    @app.get("/schema")
    async def schemas() -> Response:
        return _json(schema)

    @app.post("/reset", openapi_extra=_takes(Reset.model_json_schema()))
    async def reset(request: Request) -> Response:
        options = read_reset(await bodies.read(request))
        new = options.episode_id not in pool
        key = await pool.take(options.episode_id)
        try:
            answer = await pool.find(key).reset(options.model_copy(update={"episode_id": key}))
        except Refused:
            if new:
                await pool.release(key)
            raise
        pool.latest = key
        return _json(answer | {"episode_id": key})

    @app.post("/step", openapi_extra=_takes(_STEP))
    async def step(request: Request, episode_id: str | None = None) -> Response:
        body = await bodies.read(request)
        if bare := bool(body) and catalogue.shape.action is not None and not body.keys() & {"action", "type"}:
            body = {"episode_id": body.pop("episode_id", None), "action": body}
        # The last two are OpenEnv's own, and change nothing here. A misspelled id must not fall to another's episode.
        unknown = body.keys() - {"action", "episode_id", "request_id", "timeout_s"}
        if unknown or not isinstance(body.get("action"), dict):
            raise Refused('A step is {"action": {...}}, with an optional "episode_id".')
        named = next((key for key in (body.get("episode_id"), episode_id) if key is not None), None)
        key = pool.latest if named is None else named
        unattended = named is None and (key not in pool or (bare and pool.find(key).done))
        if unattended and catalogue.shape.stateless and "type" not in body["action"]:
            return _json(await pool.score_once(body["action"]))
        return _json(await pool.find(key).step(body["action"]) | {"episode_id": key})

    @app.get("/state")
    async def state(episode_id: str | None = None) -> Response:
        if episode_id is None and pool.latest not in pool:
            return _json({"episode_id": None, "step_count": 0, "done": False})
        return _json(pool.find(pool.latest if episode_id is None else episode_id).state())

    @app.post("/mcp", openapi_extra=_takes({"type": "object"}))
    async def json_rpc(request: Request) -> Response:
        try:
            return _json(await mcp.answer(pool, await bodies.read(request), pool.latest))
        except Refused as error:
            return _json(mcp.unreadable(error))

    @app.post("/{name}/tasks", openapi_extra=_takes({"properties": {"split": {"enum": ["train", "eval"]}}}))
    async def tasks(name: str, request: Request) -> Response:
        if name.lower() != catalogue.name.lower():
            return _json({"detail": f"This server's environment is {catalogue.name}."}, 404)
        split = read_reset(await bodies.read(request)).split
        return _json({"tasks": await catalogue.listing(split), "env_name": catalogue.name})

    return app


def listen(host: str, port: int) -> socket.socket:
    """Bound here and not by uvicorn, so that a taken port is a plain message and port 0 can be reported."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def create_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        http=TimedProtocol,
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # A trainer that is generating may not answer pings. Idle time is the limit.
        timeout_graceful_shutdown=5,
    )
    return uvicorn.Server(config)


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content, default=str), status, media_type="application/json")


def _takes(schema: dict[str, Any]) -> dict[str, Any]:
    """Describes a body at /docs. Bodies are read by `Bodies`, which limits their size."""
    return {"requestBody": {"content": {"application/json": {"schema": schema}}}}

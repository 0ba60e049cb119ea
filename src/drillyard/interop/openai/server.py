"""The OpenAI-compatible routes, for `drillyard host` and for the episodes of a function agent."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError

from drillyard.core.errors import InputError, RunError
from drillyard.core.settings import explain
from drillyard.interop.openai.wire import ApiError, ChatRequest, events
from drillyard.interop.openenv.server.bodies import Bodies
from drillyard.interop.openenv.server.guard import Guard
from drillyard.interop.openenv.wire import Refused

MAX_REQUEST_BYTES = 4 * 2**20

_STATUS = {"TIMEOUT": 408, "TOO_LARGE": 413, "CAPACITY_REACHED": 429}

# (what the path has before /v1, the request) -> the completion.
Answerer = Callable[[str, ChatRequest], Awaitable[dict[str, Any]]]


def create_app(name: str, answer: Answerer, *, prefix: str = "", token: str = "", loopback: bool = True) -> FastAPI:
    """`prefix` is empty, or `/{place}`."""
    app, bodies = FastAPI(openapi_url=None), Bodies(largest=MAX_REQUEST_BYTES)
    app.add_middleware(Guard, token=token, loopback=loopback)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "healthy"}

    @app.get(f"{prefix}/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "drillyard"}]}

    @app.post(f"{prefix}/v1/chat/completions")
    async def complete(request: Request) -> Response:
        try:
            chat = ChatRequest.model_validate({"model": name} | await bodies.read(request))
            found = await answer(request.path_params.get("place", ""), chat)
        except ValidationError as error:
            return _error(ApiError(explain(error)))
        except Refused as error:
            return _error(ApiError(str(error), _STATUS.get(error.code, 400)))
        except (InputError, RunError) as error:
            return _error(ApiError(str(error), 400 if isinstance(error, InputError) else 500))
        except ApiError as error:
            return _error(error)
        if chat.stream:
            return Response("".join(events(found, chat)), media_type="text/event-stream")
        return Response(json.dumps(found), media_type="application/json")

    return app


def _error(error: ApiError) -> Response:
    body = json.dumps({"error": {"message": str(error), "type": error.code, "code": error.code}})
    return Response(body, error.status, {"Connection": "close"}, "application/json")

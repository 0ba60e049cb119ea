"""The OpenAI-compatible routes: the one request path of `drillyard host` and of a function agent's episodes."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from drillyard.core.episode import Turn
from drillyard.core.seeds import derive
from drillyard.interop.openai import chat, responses
from drillyard.interop.openai.errors import ApiError
from drillyard.interop.openai.request import ChatRequest
from drillyard.interop.openenv.server.bodies import Bodies
from drillyard.interop.openenv.server.guard import Guard

MAX_REQUEST_BYTES = 4 * 2**20
MOST_OPEN = 64

# (what the path has before /v1, the request) -> one of the model's turns. It is cancelled if the client hangs up.
Answerer = Callable[[str, ChatRequest], Awaitable[Turn]]
# The same, with the request's body -> the whole answer.
_Route = Callable[[str, dict[str, Any]], Awaitable[Response]]


def create_app(name: str, answer: Answerer, *, prefix: str = "", token: str = "", loopback: bool = True) -> FastAPI:
    """`prefix` is empty, or `/{place}`."""
    app, bodies, api = FastAPI(openapi_url=None), Bodies(largest=MAX_REQUEST_BYTES), _Api(answer)
    app.add_middleware(Guard, token=token, loopback=loopback)
    card = {"id": name, "object": "model", "created": 0, "owned_by": "drillyard"}

    async def serve(request: Request, route: _Route) -> Response:
        try:
            body = {"model": name} | await bodies.read(request)
            return await _while_connected(request, route(request.path_params.get("place", ""), body))
        except Exception as error:
            return _error(ApiError.of(error))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        asked, ours = f"{request.method} {request.url.path:.100}", "/v1/chat/completions, /v1/responses and /v1/models"
        return _error(ApiError(f"{asked} is not supported. There are {ours}.", error.status_code))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "healthy"}

    @app.get(f"{prefix}/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @app.get(f"{prefix}/v1/models/{{wanted:path}}")
    async def model(wanted: str) -> Response:
        return _json(card) if wanted == name else _error(ApiError(f"The only model is {name}.", 404, "model_not_found"))

    @app.post(f"{prefix}/v1/chat/completions")
    async def complete(request: Request) -> Response:
        return await serve(request, api.complete)

    @app.post(f"{prefix}/v1/responses")
    async def respond(request: Request) -> Response:
        return await serve(request, api.respond)

    return app


class _Api:
    """Requests are read on a thread, since their images take time to decode."""

    def __init__(self, answer: Answerer) -> None:
        self._answer = answer
        self._open: Counter[str] = Counter()
        self._conversations = responses.Conversations()

    async def complete(self, place: str, body: dict[str, Any]) -> Response:
        request = await asyncio.to_thread(ChatRequest.model_validate, body)
        answer = chat.completion(await self._turns(place, request), request)
        return _stream(chat.events(answer, request)) if request.stream else _json(answer)

    async def respond(self, place: str, body: dict[str, Any]) -> Response:
        given = responses.ResponsesRequest.model_validate(body)
        request = await asyncio.to_thread(given.as_chat, self._conversations.get(place, given.previous_response_id))
        (turn,) = await self._turns(place, request)
        answer = responses.response(turn, message := chat.assistant_message(turn, request), given)
        answer |= chat.flagged(turn, request)
        if given.store:
            self._conversations.add(place, answer["id"], [*request.messages[bool(given.instructions) :], message])
        return _stream(responses.events(answer)) if given.stream else _json(answer)

    async def _turns(self, place: str, request: ChatRequest) -> list[Turn]:
        """One for each of the request's `n` choices."""
        if self._open[place] + request.n > MOST_OPEN:
            raise ApiError(f"At most {MOST_OPEN} answers are made at once. Try again soon.", 429, "rate_limit_exceeded")
        seeds = [None if request.seed is None else derive(request.seed, index) for index in range(request.n)]
        work = [asyncio.ensure_future(self._answer(place, request.model_copy(update={"seed": s}))) for s in seeds]
        self._open += (taken := Counter({place: request.n}))
        try:
            return await asyncio.gather(*work)
        finally:
            self._open -= taken
            for each in work:
                each.cancel()


async def _while_connected(request: Request, answer: Awaitable[Response]) -> Response:
    """The body has been read, so the next thing to come from the client is its hanging up."""
    answering, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() else Response(status_code=499)
    finally:
        answering.cancel()
        leaving.cancel()


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _stream(events: Iterable[str]) -> Response:
    return Response("".join(events), media_type="text/event-stream")


def _error(error: ApiError) -> Response:
    response = _json(error.body(), error.status)
    response.headers["Connection"] = "close"  # The rest of its body may be unread.
    return response

"""Who may talk to the server."""

from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_OPEN = ("/", "/health")


class Guard:
    """Demands the bearer token, if there is one. Refuses other sites' pages, which a browser lets reach loopback."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] != "lifespan" and scope["path"] not in _OPEN
        refusal = self._refusal(Headers(scope=scope)) if guarded else None
        if refusal is not None and scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # Before accepting, this is HTTP 403.
        else:
            await (refusal or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        if self._token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not compare_digest(given.strip().encode(), self._token):
                detail = "Send the server's token as `Authorization: Bearer TOKEN`."
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        elif "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            return JSONResponse({"detail": "BufferPool of other sites need the server to have a token."}, 403)
        return None

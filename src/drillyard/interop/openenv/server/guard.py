"""Who may talk to the server."""

import re
from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from drillyard.interop.openenv.address import is_loopback

_OPEN = ("/", "/health")


class Guard:
    """Demands the bearer token, if there is one. Refuses other sites' pages, which a browser lets reach loopback."""

    def __init__(self, app: ASGIApp, token: str, loopback: bool) -> None:
        self._app, self._token, self._loopback = app, token.encode(), loopback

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
        elif self._loopback and not _is_local(headers.get("host", "localhost")):  # A name made to point here.
            return JSONResponse({"detail": "Requests for another host name need the server to have a token."}, 403)
        elif "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            return JSONResponse({"detail": "Pages of other sites need the server to have a token."}, 403)
        return None


def _is_local(host: str) -> bool:
    name = re.sub(r":\d+$", "", host.lower()).strip("[]")
    return is_loopback(name) or name.endswith(".localhost") or name == "0.0.0.0"

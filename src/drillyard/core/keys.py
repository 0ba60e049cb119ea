"""Which API key goes to which server. Every client gets its key here, and follows no redirect with it.

A key is sent only to an origin (scheme, host and port) that it is paired with. `DRILLYARD_KEYS` lists such pairs, as
`URL=VARIABLE,URL=VARIABLE`. `OPENAI_API_KEY` is also paired with OpenAI's API and with `OPENAI_BASE_URL`.
"""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from drillyard.core.errors import InputError

PAIRS_VARIABLE = "DRILLYARD_KEYS"
OPENAI_VARIABLE = "OPENAI_API_KEY"

_OPENAI = "https://api.openai.com"
# A WebSocket is opened by an HTTP request to the same server.
_SCHEMES = {"http": "http", "ws": "http", "https": "https", "wss": "https"}
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[\w:.]+\])(:\d*)?")


@dataclass(frozen=True, kw_only=True)
class Key:
    """What may be sent to `origin`. `variable` and `value` are empty where no key is paired with it."""

    origin: str
    variable: str = ""
    value: str = field(default="", repr=False)

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.value}"} if self.value else {}

    def hide(self, text: str) -> str:
        """A server's text without the key, which some servers repeat."""
        return text.replace(self.value, "[key]") if self.value else text

    def advice(self, usual: str) -> str:
        """What to tell the user after HTTP 401 or 403. `usual` is the variable that often holds such a server's key."""
        if self.value:
            return f"It refused the key in {self.variable}. Set that to a valid one."
        if self.variable:
            return f"It needs a key. Set {self.variable}."
        return (
            "It needs a key, and a key is sent only to a server that it is paired with. "
            f"To send the one in {usual}, set {PAIRS_VARIABLE}={self.origin}={usual}"
        )


def key_for(url: str) -> Key:
    """The key that is meant for the server at `url`, which may be none."""
    origin = _origin(url)
    variable = _pairs().get(origin, "")
    return Key(origin=origin, variable=variable, value=read_key(variable) if variable else "")


def read_key(variable: str) -> str:
    """Empty if it is not set. A server reads its own key so; a client calls `key_for`."""
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{variable} must be printable ASCII on one line. Set it to the key alone.")
    return value


def _pairs() -> dict[str, str]:
    """The variable that holds each origin's key."""
    pairs = {origin: OPENAI_VARIABLE for origin in (_OPENAI, _origin(os.environ.get("OPENAI_BASE_URL", ""))) if origin}
    for number, pair in enumerate(os.environ.get(PAIRS_VARIABLE, "").replace(",", " ").split(), 1):
        url, _, variable = pair.rpartition("=")
        # The entry is not quoted: the user may have written the key itself in place of its variable.
        if not (_origin(url) and re.fullmatch(r"\w+", variable) and variable in os.environ):
            raise InputError(
                f"Entry {number} of {PAIRS_VARIABLE} must be a URL, then =, then the name of a variable that is set "
                "and holds its key, as in https://api.example.com=EXAMPLE_API_KEY."
            )
        pairs[_origin(url)] = variable
    return pairs


def _origin(url: str) -> str:
    """`scheme://host[:port]` in one spelling. Empty unless every URL parser would read the same host."""
    try:
        parts = urlsplit(url.strip())
        scheme, host, port = _SCHEMES.get(parts.scheme), parts.hostname, parts.port
    except ValueError:
        return ""
    if not (scheme and host) or not _HOST_AND_PORT.fullmatch(parts.netloc):
        return ""
    host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{host}" if port in (None, _DEFAULT_PORTS[scheme]) else f"{scheme}://{host}:{port}"

"""Where an OpenEnv server is, and the plain HTTP questions that a client asks it."""

from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import httpx

from drillyard.core.errors import InputError, describe
from drillyard.core.keys import PAIRS_VARIABLE, Key, key_for, read_key
from drillyard.core.waiting import waiting_for

TOKEN_VARIABLE = "DRILLYARD_TOKEN"
ANSWER_SECONDS = 15.0


def token() -> str:
    """The bearer token that our servers demand. Empty for none. What a client sends is its `Address.key`."""
    return read_key(TOKEN_VARIABLE)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True, kw_only=True)
class Address:
    """A `local` server is reached directly, whatever proxy the environment names."""

    http: str
    socket: str
    local: bool

    @classmethod
    def parse(cls, url: str) -> "Address":
        try:
            parts = urlsplit(url.strip())
            host, _ = parts.hostname, parts.port
        except ValueError as error:
            raise InputError(f"{url} is not a URL: {error}.") from None
        if not host or parts.query or "@" in parts.netloc:
            raise InputError(
                f"An environment's URL is http[s]://HOST[:PORT][/PATH], with no query or password. "
                f"To send a token, set {TOKEN_VARIABLE} to it, and {PAIRS_VARIABLE} to URL={TOKEN_VARIABLE}."
            )
        if host == "huggingface.co":
            raise InputError(f"{url} is a Space's page. Its server is at https://OWNER-NAME.hf.space.")
        rest = ("s" if parts.scheme in ("https", "wss") else "") + "://" + parts.netloc
        rest += parts.path.rstrip("/").removesuffix("/ws")
        return cls(http=f"http{rest}", socket=f"ws{rest}/ws", local=is_loopback(host))

    def key(self) -> Key:
        """The token that the user has paired with this server, if any."""
        return key_for(self.http)

    def fetch(self, path: str, body: Any = None, *, seconds: float = ANSWER_SECONDS) -> tuple[int, dict[str, Any]]:
        """GET, or POST a `body`. Returns the status and the JSON object, which is empty if the answer is not one."""
        try:
            with waiting_for(f"{self.http}{path} to answer"):
                answer = httpx.request(
                    "GET" if body is None else "POST",
                    self.http + path,
                    json=body,
                    headers=self.key().headers(),
                    timeout=seconds,
                    trust_env=not self.local,
                )
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise InputError(f"No answer from {self.http}. Is the server running? {describe(error)}") from None
        if answer.status_code in (401, 403):
            raise InputError(f"{self.http} answered HTTP {answer.status_code}. {self.key().advice(TOKEN_VARIABLE)}")
        try:
            found = answer.json()
        except ValueError:
            found = None
        return answer.status_code, found if isinstance(found, dict) else {}

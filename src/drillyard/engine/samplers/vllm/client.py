"""Requests to a `vllm serve`. No message made here holds its key."""

import re
from contextlib import suppress
from typing import Any

import httpx

from drillyard.core.errors import RunError, describe
from drillyard.core.keys import key_for
from drillyard.core.waiting import waiting_for
from drillyard.engine.samplers.vllm.settings import KEY_VARIABLE

# Connecting gets long too: its clock runs on while a busy machine or an environment holds up the event loop.
ANSWER_SECONDS, CONNECT_SECONDS, LIST_SECONDS = 1800.0, 120.0, 20.0

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


class Refused(RunError):
    """The server answered with an HTTP error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str) -> None:
        self._url = url
        self._key = key_for(url)
        self._tls = httpx.create_ssl_context()

    async def models(self) -> list[dict[str, Any]]:
        """The cards of its models and adapters. Each has an `id`."""
        cards = field(await self.send("/v1/models", seconds=LIST_SECONDS), "data")
        if not (isinstance(cards, list) and cards and all(field(card, "id") for card in cards)):
            raise RunError(f"{self._url} is not a vLLM server: it lists no models.")
        return cards

    async def send(self, route: str, body: dict[str, Any] | None = None, seconds: float = ANSWER_SECONDS) -> Any:
        """The answer's JSON, or None if it is text."""
        headers = self._key.headers()
        timeout = httpx.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))
        try:
            url = httpx.URL(self._url + route)
            proxied = not _LOOPBACK.fullmatch(url.host)
            # A connection for each request: a kept one would have been closed by the server during the update.
            async with httpx.AsyncClient(verify=self._tls, timeout=timeout, trust_env=proxied) as client:
                with waiting_for(f"an answer from the vLLM server at {self._url}"):
                    response = await client.request("GET" if body is None else "POST", url, headers=headers, json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RunError(f"Cannot reach the vLLM server at {self._url} ({self.excerpt(describe(error))}).") from None
        answer = None
        with suppress(ValueError, RecursionError):
            answer = response.json()
        if response.is_success:
            return answer
        why = self.excerpt(str(field(answer, "error", "message") or response.text))
        if response.status_code in (401, 403):
            why = self._key.advice(KEY_VARIABLE)
        message = f"The vLLM server at {self._url} refused {route} (HTTP {response.status_code}: {why})."
        raise Refused(message, response.status_code)

    def lacks(self, what: str) -> RunError:
        return RunError(f"The vLLM server at {self._url} {what}.")

    def excerpt(self, text: str) -> str:
        text = self._key.hide(text)
        return " ".join("".join(char if char.isprintable() else " " for char in text[:2000]).split())[:300]


def field(value: Any, *path: str | int) -> Any:
    """None where the server's answer has another shape."""
    with suppress(LookupError, TypeError):
        for key in path:
            value = value[key]
        return value
    return None

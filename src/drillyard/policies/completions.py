"""A client of an OpenAI-compatible server. The key is read here, and no message made here holds it."""

import asyncio
import json
import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from random import Random
from typing import Any
from urllib.parse import unquote

import httpx

from drillyard.background import wait_for
from drillyard.errors import InputError, describe
from drillyard.remote.address import is_loopback

KEY_VARIABLE = "OPENAI_API_KEY"
PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
LONGEST_RETRY_AFTER = 120.0
REQUESTS_AT_ONCE = 8
ANSWER_SECONDS = 600.0

_CONNECT_SECONDS, _LIST_SECONDS = 5.0, 20.0
_TOO_LONG = re.compile(r"context[ _](length|size|window)|max(imum)?[ _-]model[ _-]len|prompt is too long", re.I)


class EndpointError(Exception):
    """The server gave no usable answer. It is never the model's mistake."""


class ContextFull(EndpointError):
    """The conversation is longer than the served model can take."""


class Completions:
    """`address` is `http(s)://host/v1`, with `#model` unless the server lists just one. Building one contacts it."""

    def __init__(self, address: str) -> None:
        self._key = _key()
        base, _, fragment = address.partition("#")
        self._url = _parse(base, self._key)
        self.name = base
        self._tls = httpx.create_ssl_context()
        self._seats = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._jitter = Random()
        self._renamed: dict[str, str | None] = {}
        self._answers = 0
        self._down = False
        self.model = wait_for(self._choose_model(unquote(fragment)))

    async def complete(self, request: dict[str, Any]) -> Any:
        """The answer's JSON. A wrong key, URL or model raises `InputError`, since no other request would do better."""
        async with self._seats:
            while True:
                named = ((self._renamed.get(key, key), value) for key, value in request.items())
                body = {"model": self.model} | {key: value for key, value in named if key}
                response = await self._retrying("chat/completions", body)
                if not self._adapt(body, response):
                    break
        if response.is_success:
            try:
                return response.json()
            except (ValueError, RecursionError):
                raise EndpointError(f"its answer is not JSON: {self.excerpt(response.text)}") from None
        self._refuse_key(response, (401, 403))
        if response.is_redirect or response.status_code in (404, 405):
            raise InputError(
                f"{self.name} has no chat completions for model {self.model!r} ({self._why(response)}). "
                "Check the name after #, and the URL, which usually ends in /v1."
            )
        raise (ContextFull if _TOO_LONG.search(response.text) else EndpointError)(self._why(response))

    def excerpt(self, text: str) -> str:
        """The start of a server's text on one line, without the key, which some servers repeat."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:200]

    async def _choose_model(self, wanted: str) -> str:
        try:
            response = await self._send("models", None)
            if _transient(response) and not wanted:
                response = await self._retrying("models", None)
        except (httpx.HTTPError, EndpointError) as error:
            why = self.excerpt(describe(error)).rstrip(".")
            raise InputError(f"Cannot reach {self.name} ({why}). Start the server, or correct the URL.") from None
        # A key may be allowed to chat and not to list.
        self._refuse_key(response, (401,) if wanted else (401, 403))
        if wanted:
            return wanted
        try:
            names = [str(model["id"]) for model in response.json()["data"]]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise InputError(
                f"{self.name} does not list its models (HTTP {response.status_code}). "
                f"Check the URL, which usually ends in /v1, or name the model: {self.name}#MODEL"
            ) from None
        if len(names) != 1:
            listed = f" ({self.excerpt(', '.join(names))})" if names else ""
            raise InputError(f"{self.name} lists {len(names)} models{listed}. Name one: {self.name}#MODEL")
        return names[0]

    async def _retrying(self, route: str, body: dict[str, Any] | None) -> httpx.Response:
        """Once a request has used up its tries while none was answered, each gets one try until the server is back."""
        answers = self._answers
        for pause in (*PAUSES, None):
            asked = None
            try:
                response = await self._send(route, body)
            except httpx.ReadTimeout:
                why = "no answer within the time limit"
                break
            except httpx.HTTPError as error:
                why = self.excerpt(describe(error))
            else:
                if not _transient(response):
                    self._answers, self._down = self._answers + 1, False
                    return response
                why, asked = self._why(response), _retry_after(response)
            if asked and asked > LONGEST_RETRY_AFTER:
                why += f"; it asks to wait {asked:.0f} s"
                break
            if pause is None or self._down:
                break
            await asyncio.sleep(max(asked or 0.0, pause * self._jitter.uniform(0.75, 1.25)))
        self._down |= self._answers == answers
        raise EndpointError(why)

    async def _send(self, route: str, body: dict[str, Any] | None) -> httpx.Response:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        url = self._url.copy_with(path=f"{self._url.path.rstrip('/')}/{route}")
        timeout = httpx.Timeout(ANSWER_SECONDS if body else _LIST_SECONDS, connect=_CONNECT_SECONDS)
        proxied = not is_loopback(url.host)
        # A connection for each request costs little beside generation, and leaves nothing to close or go stale.
        async with httpx.AsyncClient(verify=self._tls, timeout=timeout, trust_env=proxied) as client:
            content = json.dumps(body) if body else None
            return await client.request("POST" if body else "GET", url, headers=headers, content=content)

    def _adapt(self, body: dict[str, Any], response: httpx.Response) -> bool:
        """Learn from a refusal that this server takes no seed, or has another name for the token limit."""
        if response.status_code in (400, 422) and not _TOO_LONG.search(response.text):
            for key, name in (("max_tokens", "max_completion_tokens"), ("seed", None)):
                if key in body and (name or key) in response.text:
                    self._renamed[key] = name
                    return True
        return False

    def _refuse_key(self, response: httpx.Response, statuses: tuple[int, ...]) -> None:
        """The server's own words are left out: they may quote a part of the key."""
        if response.status_code in statuses:
            problem = f"refused the key in {KEY_VARIABLE}" if self._key else "needs a key"
            raise InputError(f"{self.name} {problem} (HTTP {response.status_code}). Set {KEY_VARIABLE} to a valid one.")

    def _why(self, response: httpx.Response) -> str:
        text = response.text
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            text = str(response.json()["error"]["message"])
        return f"HTTP {response.status_code}: {self.excerpt(text) or response.reason_phrase}"


def _key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            f"{KEY_VARIABLE} holds a line break or a character that is not ASCII. Set it to the key alone."
        )
    return key


def _parse(base: str, key: str) -> httpx.URL:
    """A URL is shown in results and stored in a run's recipe, so it may hold no secret. A bad one is not quoted."""
    try:
        url = httpx.URL(base)
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host or not 0 <= (url.port or 0) < 2**16:
        raise InputError("An endpoint's URL must look like http://host:port/v1, with #MODEL after it if need be.")
    named = any(re.search("key|token|secret", name, re.IGNORECASE) for name in url.params)
    if url.userinfo or named or (len(key) >= 16 and key in base):
        raise InputError(f"The URL of the endpoint at {url.host} holds a password or key. Put it in {KEY_VARIABLE}.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions"))


def _transient(response: httpx.Response) -> bool:
    return response.status_code in (408, 429) or response.is_server_error


def _retry_after(response: httpx.Response) -> float | None:
    """The header holds seconds or a date."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, TypeError):
        return (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
    return None

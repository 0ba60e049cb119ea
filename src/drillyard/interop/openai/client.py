"""A client of an OpenAI-compatible server. The key is read here, and no message made here holds it."""

import asyncio
import json
import os
import re
from collections.abc import Awaitable
from typing import Any
from urllib.parse import unquote

import httpx
import openai

from drillyard.core.background import wait_for
from drillyard.core.errors import InputError, describe
from drillyard.interop.openenv.address import is_loopback

KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 6
REQUESTS_AT_ONCE = 8
ANSWER_SECONDS = 600.0

_CONNECT_SECONDS, _LIST_SECONDS = 5.0, 20.0
_TOO_LONG = re.compile(r"context[ _](length|size|window)|max(imum)?[ _-]model[ _-]len|prompt is too long", re.I)


class EndpointError(Exception):
    """The server gave no usable answer. It is never the model's mistake. `status` is HTTP's, if it sent one."""

    def __init__(self, why: str, status: int | None = None, body: str = "") -> None:
        super().__init__(why)
        self.status, self.body = status, body

    @property
    def transient(self) -> bool:
        return self.status is None or self.status in (408, 429) or self.status >= 500

    @property
    def context_full(self) -> bool:
        return not self.transient and bool(_TOO_LONG.search(self.body))


class Completions:
    """`address` is `http(s)://host/v1`, with `#model` unless the server lists just one. Building one contacts it."""

    def __init__(self, address: str) -> None:
        self._key = _key()
        self.name, _, fragment = address.partition("#")
        url = _parse(self.name, self._key)
        self._client = openai.AsyncOpenAI(
            api_key=self._key or "none",
            base_url=str(url.copy_with(query=None)),
            default_query=dict(url.params),
            max_retries=0,
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
            http_client=openai.DefaultAsyncHttpxClient(trust_env=not is_loopback(url.host), follow_redirects=False),
        )
        # A kept connection would go stale during an update.
        self._headers: Any = {"Connection": "close"} | ({} if self._key else {"Authorization": openai.omit})
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._renamed: dict[str, str | None] = {}
        self._answers = 0
        self._down = False
        self.model = wait_for(self._choose_model(unquote(fragment)))

    async def complete(self, request: dict[str, Any]) -> Any:
        """The answer's JSON. A wrong key, URL or model raises `InputError`, since no other request would do better."""
        request = json.loads(json.dumps(request, ensure_ascii=False).encode(errors="replace"))  # Lone surrogates.
        async with self._slots:
            while True:
                body = {name: value for key, value in request.items() if (name := self._renamed.get(key, key))}
                try:
                    return await self._create(body)
                except EndpointError as error:
                    if not self._adapt(body, error):
                        self._refuse_key(error, (401, 403))
                        if error.status in (*range(300, 400), 404, 405):
                            raise InputError(
                                f"{self.name} has no chat completions for model {self.model!r} ({error}). "
                                "Check the name after #, and the URL, which usually ends in /v1."
                            ) from None
                        raise

    def excerpt(self, text: str) -> str:
        """The start of a server's text on one line, without the key, which some servers repeat."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:200]

    async def _create(self, body: dict[str, Any]) -> Any:
        """Once a request has used up its tries while none was answered, each gets one try until the server is back."""
        answers, chat = self._answers, self._client.with_options(max_retries=0 if self._down else RETRIES).chat
        sent = chat.completions.with_raw_response.create(model=self.model, extra_headers=self._headers, **body)
        try:
            answer = await self._json(sent, ANSWER_SECONDS)
        except EndpointError as error:
            self._down = error.transient and (self._down or self._answers == answers)
            raise
        self._answers, self._down = self._answers + 1, False
        return answer

    async def _choose_model(self, wanted: str, retries: int = 0) -> str:
        models = self._client.with_options(max_retries=retries).models.with_raw_response
        try:
            listing = await self._json(models.list(extra_headers=self._headers), _LIST_SECONDS * (1 + retries))
        except EndpointError as error:
            if error.status and error.transient and not (wanted or retries):
                return await self._choose_model(wanted, RETRIES)
            if error.status is None or (error.transient and not wanted):
                raise InputError(f"Cannot reach {self.name} ({error}). Start the server, or correct the URL.") from None
            self._refuse_key(error, (401,) if wanted else (401, 403))  # A key may be allowed to chat and not to list.
            listing = None
        if wanted:
            return wanted
        try:
            names = [str(model["id"]) for model in listing["data"]]
        except (TypeError, KeyError):
            raise InputError(
                f"{self.name} does not list its models. "
                f"Check the URL, which usually ends in /v1, or name the model: {self.name}#MODEL"
            ) from None
        if len(names) != 1:
            listed = f" ({self.excerpt(', '.join(names))})" if names else ""
            raise InputError(f"{self.name} lists {len(names)} models{listed}. Name one: {self.name}#MODEL")
        return names[0]

    async def _json(self, request: Awaitable[Any], seconds: float) -> Any:
        try:
            async with asyncio.timeout(seconds):
                response = await request
        except TimeoutError:
            raise EndpointError("no answer within the time limit") from None
        except openai.APIConnectionError as error:
            raise EndpointError(self.excerpt(describe(error.__cause__ or error)).rstrip(".")) from None
        except openai.APIStatusError as error:
            said = error.body.get("message") if isinstance(error.body, dict) else None
            why = f"HTTP {error.status_code}: {self.excerpt(str(said or error.response.text))}"
            raise EndpointError(why, error.status_code, error.response.text) from None
        try:
            return json.loads(response.content)
        except (ValueError, RecursionError):
            raise EndpointError(f"its answer is not JSON: {self.excerpt(response.text)}", 200) from None

    def _adapt(self, body: dict[str, Any], error: EndpointError) -> bool:
        """Learn from a refusal that this server takes no seed or temperature, or renames the token limit."""
        if error.status in (400, 422) and not error.context_full:
            for key, name in (("max_tokens", "max_completion_tokens"), ("seed", None)):
                if key in body and (name or key) in error.body:
                    self._renamed[key] = name
                    return True
            if "temperature" in body and "temperature" in error.body:
                if body["temperature"] != 1:
                    raise InputError(f"{self.name} refuses this temperature ({error}). Set it to 1.")
                self._renamed["temperature"] = None  # 1 is what a server takes when none is sent.
                return True
        return False

    def _refuse_key(self, error: EndpointError, statuses: tuple[int, ...]) -> None:
        """The server's own words are left out: they may quote a part of the key."""
        if error.status in statuses:
            problem = f"refused the key in {KEY_VARIABLE}" if self._key else "needs a key"
            raise InputError(
                f"{self.name} {problem} (HTTP {error.status}). Set {KEY_VARIABLE} to a valid one."
            ) from None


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

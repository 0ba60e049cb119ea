"""A client of an OpenAI-compatible server. No message made here holds its key."""

import asyncio
import json
import re
from collections.abc import Awaitable
from typing import Any
from urllib.parse import unquote

import httpx
import openai

from drillyard.core.background import wait_for
from drillyard.core.errors import InputError, describe
from drillyard.core.keys import OPENAI_VARIABLE, PAIRS_VARIABLE, key_for
from drillyard.core.waiting import waiting_for
from drillyard.interop.openenv.address import is_loopback

RETRIES = 6
REQUESTS_AT_ONCE = 8
ANSWER_SECONDS = 600.0

_CONNECT_SECONDS, _LIST_SECONDS = 5.0, 20.0
_PLAIN_HEADERS = {"accept", "accept-encoding", "content-length", "content-type", "host", "user-agent"}
_PLAIN_HEADERS.add("x-stainless-raw-response")  # The SDK reads this one back, to know what to return.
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
        self.name, _, fragment = address.partition("#")
        url = _parse(self.name)
        self._key = key_for(str(url))
        if len(self._key.value) >= 16 and self._key.value in self.name:
            raise InputError(f"The URL of the endpoint at {url.host} holds its key. Take it out.")
        self._client = openai.AsyncOpenAI(
            api_key="none",  # `_set_headers` writes the real one.
            base_url=str(url.copy_with(query=None)),
            default_query=dict(url.params),
            max_retries=0,
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
            http_client=openai.DefaultAsyncHttpxClient(
                trust_env=not is_loopback(url.host),
                follow_redirects=False,
                event_hooks={"request": [self._set_headers]},
            ),
        )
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
        return " ".join(self._key.hide(text).split())[:200]

    async def _set_headers(self, request: Any) -> None:
        """The SDK adds headers from other OPENAI_ variables, and those may go only where OpenAI's key may."""
        if self._key.variable != OPENAI_VARIABLE:
            for name in request.headers.keys() - _PLAIN_HEADERS:
                del request.headers[name]
        if not self._key.value:
            request.headers.pop("Authorization", None)
        request.headers.update(self._key.headers())
        request.headers["Connection"] = "close"  # A kept connection would go stale during an update.

    async def _create(self, body: dict[str, Any]) -> Any:
        """Once a request has used up its tries while none was answered, each gets one try until the server is back."""
        answers, chat = self._answers, self._client.with_options(max_retries=0 if self._down else RETRIES).chat
        sent = chat.completions.with_raw_response.create(model=self.model, **body)
        try:
            with waiting_for(f"an answer from {self.name}"):
                answer = await self._json(sent, ANSWER_SECONDS)
        except EndpointError as error:
            self._down = error.transient and (self._down or self._answers == answers)
            raise
        self._answers, self._down = self._answers + 1, False
        return answer

    async def _choose_model(self, wanted: str, retries: int = 0) -> str:
        models = self._client.with_options(max_retries=retries).models.with_raw_response
        try:
            listing = await self._json(models.list(), _LIST_SECONDS * (1 + retries))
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
            advice = self._key.advice(OPENAI_VARIABLE)
            raise InputError(f"{self.name} answered HTTP {error.status}. {advice}") from None


def _parse(base: str) -> httpx.URL:
    """A URL is shown in results and stored in a run's recipe, so it may hold no secret. A bad one is not quoted."""
    try:
        url = httpx.URL(base)
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host or not 0 <= (url.port or 0) < 2**16:
        raise InputError("An endpoint's URL must look like http://host:port/v1, with #MODEL after it if need be.")
    if url.userinfo or set(url.params) - {"api-version"}:
        raise InputError(
            f"The URL of the endpoint at {url.host} is stored, so it may hold no password, and no query but "
            f"api-version. Put a key in a variable, and pair that with the server in {PAIRS_VARIABLE}."
        )
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions"))

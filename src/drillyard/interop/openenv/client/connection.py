"""A client's session on an OpenEnv server: one WebSocket, which is never reopened and never reused.

Sockets live on an event loop of their own, so pings are answered and time limits hold while generation blocks.
"""

import asyncio
import json
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from time import monotonic
from typing import Any, TypeVar

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from drillyard.core.background import event_loop
from drillyard.core.errors import RunError, describe
from drillyard.core.keys import Key
from drillyard.core.waiting import waiting_for
from drillyard.interop.openenv.address import TOKEN_VARIABLE, Address

T = TypeVar("T")

MAX_ANSWER_BYTES = 64 * 2**20
# How long to wait for a session while the server is down, is full of other clients, or is full of our own episodes
# and none of them moves.
DOWN_SECONDS = 10.0
FULL_SECONDS = 60.0
STALLED_SECONDS = 900.0
_CLOSE_SECONDS = 5.0


class Refusal(RunError):
    """The server answered with an error, and the session lives."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(str(data.get("message") or "the server reported an error")[:2000])
        self.code, self.details = data.get("code"), data.get("errors")


class NoSession(RunError):
    """The server stayed full for as long as we would wait."""


class _Full(Exception):
    """The server has no free session."""


class _ConnectWithoutRedirects(connect):
    """The token is meant for one server, and some versions of websockets would send it on to another."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class _Queue:
    """This process's episodes at one server. Only the first of them tries to connect."""

    def __init__(self) -> None:
        self.first = asyncio.Lock()
        self.freed = asyncio.Event()
        self.inside = 0
        self.moved = 0.0
        self.was_full = False


@cache
def _queue(url: str) -> _Queue:
    return _Queue()


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run a coroutine that uses a `Connection`. Cancelling the future cancels it."""
    return asyncio.run_coroutine_threadsafe(work, event_loop("sockets"))


async def run(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(start(work))


class Connection:
    """Use it through `start` or `run`. `seconds` limits each answer; time in the queue is not counted."""

    def __init__(self, address: Address, seconds: float) -> None:
        self.seconds = seconds
        self._address, self._key = address, address.key()
        self._queue = _queue(address.socket)
        self._socket: ClientConnection | None = None
        self._inside = False

    @property
    def scarce(self) -> bool:
        """Whether this process has ever had to queue for a session on this server."""
        return self._queue.was_full

    async def open(self, patience: float | None = None) -> None:
        """Take a session, queueing while the server is full."""
        with waiting_for(f"a free session at {self._address.http}. With more sessions, more episodes play at once"):
            await self._queue_up(patience)

    async def ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """Send a `reset` or `step`, and return the answer's `observation`, `reward` and `done`."""
        answer = await self._exchange({"type": kind, "data": data})
        self._queue.moved = monotonic()
        if answer.get("type") == "error":
            raise Refusal(answer["data"])
        if not isinstance(answer["data"].get("observation"), dict):
            raise RunError(f"the server answered a {kind} with no observation: {answer!r:.200}")
        return answer["data"]

    async def close(self) -> None:
        """Wait for the server to hang up, because that is when its session is free."""
        try:
            if self._socket is not None:
                with suppress(ConnectionClosed, TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        await self._socket.send('{"type": "close"}')
                        await self._socket.wait_closed()
        finally:
            self._drop()

    async def _queue_up(self, patience: float | None) -> None:
        queue, since, delay = self._queue, monotonic(), 0.02
        if not queue.first.locked():
            with suppress(_Full, ConnectionError):
                return await self._connect()
        async with queue.first:
            while True:
                queue.freed.clear()
                try:
                    return await self._connect()
                except _Full:
                    queue.was_full = True
                    allowed = patience or (STALLED_SECONDS if queue.inside else FULL_SECONDS)
                    failure: type[RunError] = NoSession
                    trouble = f"had no free session for {allowed:g} s. Close its other clients, or raise its capacity"
                except ConnectionError as error:
                    allowed, failure, trouble = DOWN_SECONDS, RunError, f"cannot be reached: {error}"
                if monotonic() - max(since, queue.moved) > allowed:
                    raise failure(f"{self._address.http} {trouble}")
                try:
                    async with asyncio.timeout(delay):  # Python 3.11's `wait_for` can swallow a cancellation.
                        await queue.freed.wait()
                    delay = 0.02
                except TimeoutError:
                    delay = min(2 * delay, 2.0)

    async def _connect(self) -> None:
        try:
            self._socket = await _ConnectWithoutRedirects(
                self._address.socket,
                additional_headers=self._key.headers(),
                proxy=None if self._address.local else True,
                compression=None,
                max_size=MAX_ANSWER_BYTES,
                ping_timeout=None,  # A server may be too busy to answer a ping; `seconds` is the limit.
            )
        except InvalidStatus as error:
            status = error.response.status_code
            if status in (429, 503):
                raise _Full from None
            failure = ConnectionError if status >= 500 else RunError
            advice = f". If it is an OpenEnv server: {self._key.advice(TOKEN_VARIABLE)}" if status in (401, 403) else ""
            raise failure(f"{self._address.socket} refused a WebSocket with HTTP {status}{advice}") from None
        except (OSError, WebSocketException) as error:
            raise ConnectionError(describe(error)) from None
        # A full server says so only after accepting, so ask something harmless. Any other answer means we are in.
        answer = await self._exchange({"type": "state"})
        code = answer["data"].get("code") if answer.get("type") == "error" else None
        if code in ("CAPACITY_REACHED", "FACTORY_ERROR", "SESSION_ERROR"):
            self._drop()
            raise _Full if code == "CAPACITY_REACHED" else Refusal(answer["data"])
        self._inside = True
        self._queue.inside += 1

    async def _exchange(self, message: dict[str, Any]) -> dict[str, Any]:
        """Answers carry no id, so after any failure the socket is dropped: a late answer would pass for the next."""
        if self._socket is None:
            raise RunError("the session on the server was lost")
        text = json.dumps(message, default=str)
        try:
            async with asyncio.timeout(self.seconds):
                with suppress(ConnectionClosed):  # The server's last words may still be there to read.
                    await self._socket.send(text)
                with waiting_for(f"{self._address.http} to answer a {message['type']}"):
                    return _read(await self._socket.recv(), self._key)
        except BaseException as error:
            inside = self._inside
            self._drop()
            if isinstance(error, TimeoutError):
                raise RunError(f"the server took more than {self.seconds:g} s to answer a {message['type']}") from None
            if isinstance(error, ConnectionClosed):
                failure = RunError if inside else ConnectionError
                raise failure(f"the session on the server was lost ({self._key.hide(str(error))})") from None
            raise

    def _drop(self) -> None:
        if self._socket is not None:
            self._socket.transport.abort()
            self._socket = None
        if self._inside:
            self._inside = False
            self._queue.inside -= 1
            self._queue.moved = monotonic()
            self._queue.freed.set()


def _read(text: str | bytes, key: Key) -> dict[str, Any]:
    """An error's text is shown and stored, so the key is taken out of it."""
    with suppress(ValueError, RecursionError):
        answer = json.loads(text)
        if isinstance(answer, dict) and isinstance(answer.get("data"), dict):
            if answer.get("type") == "error" and "message" in answer["data"]:
                answer["data"]["message"] = key.hide(str(answer["data"]["message"] or ""))
            return answer
    raise RunError(f"the server's answer is not an OpenEnv message: {key.hide(repr(text)):.200}")

"""One session with an MCP server, for any thread to call. It works with versions 1 and 2 of the `mcp` package."""

import asyncio
import atexit
import os
import sys
from collections.abc import Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AsyncExitStack
from functools import cache
from importlib import import_module
from importlib.metadata import version
from tempfile import TemporaryFile
from typing import Any, TypeVar

from mcp import ClientSession, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import INVALID_PARAMS, PaginatedRequestParams

from drillyard.core.background import event_loop
from drillyard.core.errors import RunError, describe
from drillyard.core.keys import key_for
from drillyard.core.textfile import last_printed
from drillyard.envs.tools import BadCall
from drillyard.interop.mcp.settings import McpSettings
from drillyard.interop.openenv.address import Address

T = TypeVar("T")

_http = import_module("httpx" if version("mcp").startswith("1.") else "httpx2")  # Each takes only its own kind.
_certificates = cache(_http.create_ssl_context)  # Slow to load.
_SHORT_SECONDS = 5.0


class Connection:
    """Once it is `closed` it stays so: an episode never goes on in a session that has not seen its earlier calls."""

    def __init__(self, settings: McpSettings) -> None:
        self.closed = False
        self._settings, self._key = settings, key_for(settings.url or "")
        self._advice = ""
        self._stopping = asyncio.Event()
        self._opened: Future[list[dict[str, Any]]] = Future()
        self._held = _start(self._hold())
        atexit.register(self.close)

    def tools(self) -> list[dict[str, Any]]:
        """As the server listed them when the session began. Waits for that."""
        try:
            return self._result(self._opened, self._settings.timeout)
        except Exception as error:
            self.close()
            raise self._failure(error) from None

    def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The tool's result, as it is on the wire."""
        try:
            return _plain(self._ask(self._session.call_tool(name, arguments), self._settings.timeout))
        except Exception as error:
            if getattr(getattr(error, "error", None), "code", None) == INVALID_PARAMS:
                raise BadCall(self._key.hide(str(error))[:300]) from None
            try:  # Is it this call that failed, or the whole server?
                self._ask(self._session.list_tools(), min(self._settings.timeout, _SHORT_SECONDS))
            except Exception:
                self.close()
            raise self._failure(error) from None

    def stop(self) -> None:
        """Begin to end the session, and the server if it was started here."""
        self.closed = True
        event_loop("mcp").call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        """`stop`, and wait for it."""
        self.stop()
        wait([self._held], _SHORT_SECONDS)
        atexit.unregister(self.close)

    def _ask(self, request: Coroutine[Any, Any, T], seconds: float) -> T:
        answer = _start(request)
        try:
            return self._result(answer, seconds)
        finally:
            answer.cancel()

    def _result(self, answer: Future[T], seconds: float) -> T:
        either: list[Future[Any]] = [answer, self._held]
        wait(either, seconds, FIRST_COMPLETED)
        if answer.done():
            return answer.result()
        if self._held.done():
            raise self._held.exception() or RunError("the session was closed")
        raise RunError(f"no answer in {seconds:g} s, which is env_args.timeout")

    def _failure(self, error: BaseException) -> RunError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return RunError(self._key.hide(f"The MCP server failed: {describe(error).rstrip('.')}. {self._advice}").strip())

    async def _hold(self) -> None:
        """The client's contexts have to be entered and left by one task, which is this."""
        try:
            async with AsyncExitStack() as stack:
                transport = self._over_http(stack) if self._settings.url else self._over_stdio(stack)
                read, write, *_ = await stack.enter_async_context(transport)
                self._session = await stack.enter_async_context(ClientSession(read, write))
                async with asyncio.TaskGroup() as group:
                    greeting = group.create_task(self._greet())
                    await self._stopping.wait()
                    greeting.cancel()
        finally:
            self.closed = True

    async def _greet(self) -> None:
        await self._session.initialize()
        pages = [_plain(await self._session.list_tools())]
        while cursor := pages[-1].get("nextCursor"):
            pages.append(_plain(await self._session.list_tools(params=PaginatedRequestParams(cursor=cursor))))
        self._opened.set_result([tool for page in pages for tool in page["tools"]])

    def _over_http(self, stack: AsyncExitStack) -> Any:
        async def note_refusal(response: Any) -> None:
            if response.status_code in (401, 403) and response.request.method == "POST":
                self._advice = self._key.advice("MCP_TOKEN")

        url = str(self._settings.url)
        client = _http.AsyncClient(
            headers=self._key.headers(),
            timeout=None,  # `_result` has the limit.
            verify=_certificates(),
            trust_env=not Address.parse(url).local,
            event_hooks={"response": [note_refusal]},
        )
        stack.push_async_callback(client.aclose)
        return streamable_http_client(url, http_client=client)

    def _over_stdio(self, stack: AsyncExitStack) -> Any:
        """Servers log every request, so what one prints is shown only if it fails."""
        log: Any = stack.enter_context(TemporaryFile())  # noqa: SIM115
        stack.callback(lambda: setattr(self, "_advice", last_printed(log)))
        program, *arguments = self._settings.command
        variables = {name: os.environ[name] for name in self._settings.variables}
        program = sys.executable if program == "python" else program
        return stdio_client(StdioServerParameters(command=program, args=arguments, env=variables), log)


def _start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, event_loop("mcp"))


def _plain(result: Any) -> dict[str, Any]:
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)

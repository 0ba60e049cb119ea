"""Calling an environment's code, sync or async, within a time limit."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from drillyard.errors import RunError


class Worker:
    """Runs one episode's sync code on one thread, so that things tied to a thread (SQLite) work.

    The thread is a daemon: Python cannot stop a call that hangs, but the episode and the process can leave it behind.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None

    async def call(self, what: str, seconds: float, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                if inspect.iscoroutinefunction(function):
                    return await function(*args, **kwargs)
                result = await asyncio.wrap_future(self._submit(lambda: function(*args, **kwargs)))
                return await result if inspect.isawaitable(result) else result
        except TimeoutError:
            if not limit.expired():
                raise
            self.stop()  # Its thread may be stuck; `close` gets a fresh one.
            raise RunError(f"{what} took more than its time limit of {seconds:g} s") from None
        except (SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            raise RuntimeError(repr(error)) from error  # The environment's own: it must not stop other episodes.

    def stop(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_work, args=(self._jobs,), name="drillyard-env", daemon=True).start()
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return future


def _work(jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    for job, future in iter(jobs.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except (SystemExit, StopIteration, asyncio.CancelledError) as error:  # None may pass through a future.
                future.set_exception(RuntimeError(repr(error)))
            except Exception as error:
                future.set_exception(error)

"""Calling an environment's code, sync or async, within a time limit."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any
from weakref import WeakKeyDictionary

from drillyard.core.background import offer_main_thread
from drillyard.core.errors import RunError

_Job = Callable[[], None]

_current = threading.local()  # On a worker's thread, `set_clock` belongs to the call that is running.


@contextmanager
def off_the_clock() -> Iterator[None]:
    """For sync code that queues behind other episodes: its call's time limit is lifted, and starts afresh after."""
    set_clock = getattr(_current, "set_clock", lambda running: None)
    set_clock(False)
    try:
        yield
    finally:
        set_clock(True)


class Worker:
    """Runs one episode's sync code on one thread, so that things tied to a thread (SQLite) work.

    The thread is a daemon: Python cannot stop a call that hangs, but the episode and the process can leave it behind.
    With `main_thread`, the code waits its turn on that thread instead, the only one that can set a signal handler.
    """

    def __init__(self, *, main_thread: bool = False) -> None:
        self._main_thread = main_thread
        self._jobs: SimpleQueue[_Job | None] | None = None

    async def call(self, what: str, seconds: float, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        limit, loop = asyncio.timeout(seconds), asyncio.get_running_loop()

        def set_clock(running: bool) -> None:
            with suppress(RuntimeError):  # The call is over.
                limit.reschedule(loop.time() + seconds if running and seconds is not None else None)

        def job() -> Any:
            _current.set_clock = lambda running: loop.call_soon_threadsafe(set_clock, running)
            if self._main_thread:
                _current.set_clock(True)
            return function(*args, **kwargs)

        try:
            async with limit:
                if inspect.iscoroutinefunction(function):
                    return await function(*args, **kwargs)
                set_clock(not self._main_thread)
                result = await self._submit(job)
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

    def _submit(self, job: Callable[[], Any]) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        whole = partial(_do, job, future, _COMPLETIONS.get(loop) or _COMPLETIONS.setdefault(loop, _Completions()))
        if not (self._main_thread and offer_main_thread(whole)):
            if self._jobs is None:
                self._jobs = SimpleQueue()
                threading.Thread(target=_work, args=(self._jobs,), name="drillyard-env", daemon=True).start()
            self._jobs.put(whole)
        return future


class _Completions:
    """Finished calls on their way to one event loop. They share a wake-up, which costs more than a small tool."""

    def __init__(self) -> None:
        self._finished: deque[tuple[asyncio.Future[Any], Callable[[Any], None], Any]] = deque()
        self._rung = False

    def put(self, future: asyncio.Future[Any], settle: Callable[[Any], None], value: Any) -> None:
        self._finished.append((future, settle, value))
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # The loop has closed, and nobody waits.
                future.get_loop().call_soon_threadsafe(self._empty)

    def _empty(self) -> None:
        self._rung = False  # First, so that a call which finishes from here on is either seen below or rings again.
        while self._finished:
            future, settle, value = self._finished.popleft()
            if not future.done():
                settle(value)


_COMPLETIONS: WeakKeyDictionary[asyncio.AbstractEventLoop, _Completions] = WeakKeyDictionary()


def _work(jobs: SimpleQueue[_Job | None]) -> None:
    for job in iter(jobs.get, None):
        job()


def _do(job: Callable[[], Any], future: asyncio.Future[Any], completions: _Completions) -> None:
    if not future.cancelled():
        try:
            completions.put(future, future.set_result, job())
        except (SystemExit, StopIteration, asyncio.CancelledError) as error:  # None may pass through a future.
            completions.put(future, future.set_exception, RuntimeError(repr(error)))
        except Exception as error:
            completions.put(future, future.set_exception, error)

"""Calling an environment's code, sync or async, within a time limit."""

import asyncio
import inspect
import math
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any
from weakref import WeakKeyDictionary

from drillyard.core.background import offer_main_thread
from drillyard.core.errors import RunError
from drillyard.core.waiting import waiting_for
from drillyard.envs.main_thread import BROKEN_OFF, MainThread, awaited_without_alarms

_Job = Callable[[], None]

_current = threading.local()  # On a worker's thread, `set_clock` belongs to the call that is running.
_idle: list[SimpleQueue[_Job | None]] = []  # The queues of threads that no episode has.
if hasattr(os, "register_at_fork"):  # A forked process has none of the threads.
    os.register_at_fork(after_in_child=_idle.clear)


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
    Code that needs the main thread, the only one that can set a signal handler, waits its turn there instead.
    """

    def __init__(self, *, main_thread: MainThread | None = None) -> None:
        self._main_thread = main_thread or MainThread()
        self._on_main = self._main_thread.needed
        self._jobs: SimpleQueue[_Job | None] | None = None
        self._unfinished = 0
        self.broke_off = False  # Whether a call was made twice, since it turned out to need the main thread.

    async def call(self, what: str, seconds: float, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        limit, loop = asyncio.timeout(seconds), asyncio.get_running_loop()
        bound = partial(function, *args, **kwargs)

        def set_clock(running: bool) -> None:
            with suppress(RuntimeError):  # The call is over.
                limit.reschedule(loop.time() + seconds if running and seconds is not None else None)

        def job() -> Any:
            _current.set_clock = lambda running: loop.call_soon_threadsafe(set_clock, running)
            try:
                if self._on_main:
                    _current.set_clock(True)
                if threading.current_thread() is threading.main_thread():
                    return bound()
                return self._main_thread.attempt(bound)
            finally:
                vars(_current).clear()  # The thread outlives this call's event loop.

        # A server's environment has no limit here, and reports its own waits.
        limited = seconds is not None and seconds < math.inf
        notice = waiting_for(f"the environment: {what}") if limited else nullcontext()
        try:
            async with limit:
                with notice:
                    if inspect.iscoroutinefunction(function):
                        return await self._awaited(bound())
                    while True:
                        set_clock(not self._on_main)
                        if (result := await self._submit(job)) is not BROKEN_OFF:
                            return await self._awaited(result) if inspect.isawaitable(result) else result
                        if self._on_main:
                            raise RunError(f"{what} sets a signal handler or an alarm, and the main thread is not free")
                        self._on_main = self.broke_off = True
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

    def _awaited(self, result: Awaitable[Any]) -> Awaitable[Any]:
        return awaited_without_alarms(result) if self._main_thread.watched else result

    def stop(self) -> None:
        """Leave the thread to a later episode, unless a call may still be running on it."""
        if self._jobs is not None:
            if self._unfinished:
                self._jobs.put(None)
            else:
                _idle.append(self._jobs)
        self._jobs, self._unfinished = None, 0

    async def _submit(self, job: Callable[[], Any]) -> Any:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        whole = partial(_do, job, future, _COMPLETIONS.get(loop) or _COMPLETIONS.setdefault(loop, _Completions()))
        if not (self._on_main and offer_main_thread(whole)):
            self._jobs = self._jobs or _free_thread()
            self._jobs.put(whole)
        self._unfinished += 1
        try:
            return await future
        finally:
            self._unfinished -= not future.cancelled()


def _free_thread() -> SimpleQueue[_Job | None]:
    """Its queue. The one that was used last comes first, so that objects which are kept for each thread are reused."""
    with suppress(IndexError):
        return _idle.pop()
    jobs: SimpleQueue[_Job | None] = SimpleQueue()
    threading.Thread(target=_work, args=(jobs,), name="drillyard-env", daemon=True).start()
    return jobs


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
        del job  # Or an idle thread would keep its last environment alive, with any reward model.


def _do(job: Callable[[], Any], future: asyncio.Future[Any], completions: _Completions) -> None:
    if not future.cancelled():
        try:
            completions.put(future, future.set_result, job())
        except (SystemExit, StopIteration, asyncio.CancelledError) as error:  # None may pass through a future.
            completions.put(future, future.set_exception, RuntimeError(repr(error)))
        except Exception as error:
            completions.put(future, future.set_exception, error)

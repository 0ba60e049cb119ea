"""The event loop that episodes run on.

It has a thread of its own, so callers may already be inside a loop (a notebook), and it lasts as long as the process,
so an environment may keep connections from one step to the next.
"""

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

CLEAN_UP_SECONDS = 15.0


_loops: dict[str, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()
_main_jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
_main_waits = threading.Event()


def event_loop(name: str) -> asyncio.AbstractEventLoop:
    """The loop of that name, started when any thread first asks for it."""
    with _starting:
        if name not in _loops:
            _loops[name] = asyncio.new_event_loop()
            threading.Thread(target=_loops[name].run_forever, name=f"drillyard-{name}", daemon=True).start()
    return _loops[name]


def offer_main_thread(job: Callable[[], None]) -> bool:
    """Have the main thread do `job`, if this is it or it is in `wait_for`. Say whether it will."""
    if threading.current_thread() is threading.main_thread():
        job()
    elif _main_waits.is_set():
        _main_jobs.put(job)
    else:
        return False
    return True


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` and return its result. On Ctrl-C, cancel it and let it close its environments first."""
    ended = threading.Event()
    on_main = threading.current_thread() is threading.main_thread() and not _main_waits.is_set()
    jobs = _main_jobs if on_main else SimpleQueue()

    async def watched() -> T:
        try:
            return await work
        finally:
            ended.set()
            jobs.put(lambda: None)

    def wait(deadline: float) -> None:
        while not ended.is_set() and monotonic() < deadline:
            with suppress(Empty):  # Short waits, because a signal that lands on another thread does not wake this one.
                jobs.get(timeout=0.2)()

    if on_main:
        _main_waits.set()
    future = asyncio.run_coroutine_threadsafe(watched(), event_loop("episodes"))
    try:
        wait(math.inf)
    except BaseException:
        future.cancel()
        wait(monotonic() + CLEAN_UP_SECONDS)
        raise
    finally:
        if on_main:
            _main_waits.clear()
    return future.result()

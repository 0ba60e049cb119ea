"""The event loop that episodes run on.

It has a thread of its own, so callers may already be inside a loop (a notebook), and it lasts as long as the process,
so an environment may keep connections from one step to the next.
"""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

CLEAN_UP_SECONDS = 15.0


_loops: dict[str, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


def event_loop(name: str) -> asyncio.AbstractEventLoop:
    """The loop of that name, started when any thread first asks for it."""
    with _starting:
        if name not in _loops:
            _loops[name] = asyncio.new_event_loop()
            threading.Thread(target=_loops[name].run_forever, name=f"drillyard-{name}", daemon=True).start()
    return _loops[name]


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` and return its result. On Ctrl-C, cancel it and let it close its environments first."""
    ended = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            ended.set()

    future = asyncio.run_coroutine_threadsafe(watched(), event_loop("episodes"))
    try:
        # Short waits, because a signal that lands on another thread does not wake this one.
        while not ended.wait(0.2):
            pass
    except BaseException:
        future.cancel()
        ended.wait(CLEAN_UP_SECONDS)
        raise
    return future.result()

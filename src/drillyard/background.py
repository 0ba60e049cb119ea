"""The event loop that episodes run on.

It has a thread of its own, so callers may already be inside a loop (a notebook), and it lasts as long as the process,
so an environment may keep connections from one step to the next.
"""

import asyncio
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

CLEAN_UP_SECONDS = 15.0


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="drillyard-episodes", daemon=True).start()
    return loop


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` and return its result. On Ctrl-C, cancel it and let it close its environments first."""
    ended = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            ended.set()

    future = asyncio.run_coroutine_threadsafe(watched(), _loop())
    try:
        # Short waits, because a signal that lands on another thread does not wake this one.
        while not ended.wait(0.2):
            pass
    except BaseException:
        future.cancel()
        ended.wait(CLEAN_UP_SECONDS)
        raise
    return future.result()

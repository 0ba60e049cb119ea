"""Tiles of rows through a stack of layers, with the cores dealt among the tiles.

Torch would divide every operation among all the cores, which then wait for each other after each one and trade the
results between their caches. Where there are tiles enough, a core has one to itself for a while.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from threading import Condition

import torch

from drillyard.engine.kernels.threads import stop_openmp_threads

# A product of fewer rows spends its time reading the weights. With more, what lies between products leaves the cache.
_FEWEST_ROWS, MOST_ROWS = 192, 512


def tile_count(rows: int) -> int:
    """One more than there are threads, if that many are worth having, so that a thread always finds work."""
    return max(min(rows // _FEWEST_ROWS, torch.get_num_threads() + 1), -(-rows // MOST_ROWS))


def sweep(tiles: int, layers: int, work: Callable[[int, int], None]) -> None:
    """Call `work(tile, layer)`, without gradients, after that tile's earlier layers and that layer's earlier tiles.

    So whatever the tiles add up in a layer is added in one order, and no result depends on timing.
    """
    threads = torch.get_num_threads()
    # Only under OpenMP can threads differ in how many threads their operations use.
    most = tiles if torch.backends.openmp.is_available() else 1
    workers = max(count for count in range(1, most + 1) if threads % count == 0)
    front = _Front(tiles, layers)
    if workers == 1:
        front.serve(work)
        return

    def serve() -> None:
        front.serve(work)
        stop_openmp_threads()

    futures = [_pool(workers, threads // workers).submit(serve) for _ in range(workers)]
    try:
        for future in futures:
            future.result()
    finally:
        front.stop()
        wait(futures)
        torch.set_num_threads(threads)  # A worker's own count is also the one that later threads would start with.


@cache
def _pool(workers: int, threads_each: int) -> ThreadPoolExecutor:
    """It is kept, because each thread that has used OpenMP leaks a little memory when it ends."""

    def begin() -> None:
        torch.get_num_threads()  # A new thread's first question resets its count, so it is asked first.
        torch.set_num_threads(threads_each)
        torch.set_flush_denormal(True)  # For this thread alone.

    return ThreadPoolExecutor(workers, thread_name_prefix="drillyard-tile", initializer=begin)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of their threads.


class _Front:
    def __init__(self, tiles: int, layers: int) -> None:
        self._layers = layers
        self._done = [0] * tiles
        self._idle = set(range(tiles))
        self._stopped = False
        self._changed = Condition()

    @torch.no_grad()
    def serve(self, work: Callable[[int, int], None]) -> None:
        try:
            while (tile := self._take()) is not None:
                work(tile, self._done[tile])
                with self._changed:
                    self._done[tile] += 1
                    self._idle.add(tile)
                    self._changed.notify_all()
        finally:
            self.stop()  # All is done, or the others would wait for ever for what failed.

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _take(self) -> int | None:
        """The tile that is furthest behind, so that all are on nearby layers and share their weights in the cache."""
        with self._changed:
            while not self._stopped and self._done[-1] < self._layers:
                limits = [self._layers, *self._done]
                if ready := [tile for tile in self._idle if self._done[tile] < limits[tile]]:
                    tile = min(ready, key=lambda tile: self._done[tile] + tile)
                    self._idle.remove(tile)
                    return tile
                self._changed.wait()
            return None

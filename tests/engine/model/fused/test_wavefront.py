import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch

from drillyard.engine.model.fused.wavefront import sweep, tile_count
from tests.tiny import torch_threads


@pytest.mark.parametrize(("threads", "tiles"), [(1, 3), (2, 1), (2, 3), (4, 5), (6, 4)])
def test_work_starts_only_after_the_tiles_last_layer_and_the_layers_last_tile(threads, tiles):
    done, rng = [], Random(0)

    def work(tile, layer):
        assert not torch.is_grad_enabled()
        assert (tile == 0 or (tile - 1, layer) in done) and (layer == 0 or (tile, layer - 1) in done)
        time.sleep(rng.random() / 1000)
        done.append((tile, layer))

    with torch_threads(threads):
        sweep(tiles, 7, work)
    assert sorted(done) == [(tile, layer) for tile in range(tiles) for layer in range(7)]


def test_tiles_run_side_by_side_and_share_the_threads():
    together, counts = threading.Barrier(2, timeout=30), set()

    def work(tile, layer):
        counts.add(torch.get_num_threads())
        if (tile, layer) in ((0, 1), (1, 0)):
            together.wait()

    with torch_threads(4):
        sweep(3, 2, work)
        with ThreadPoolExecutor(1) as later:
            assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (4, 4)
    assert counts == {2}


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_reaches_the_caller_once_no_work_is_running(error):
    running = set()

    def work(tile, layer):
        if (tile, layer) == (1, 2):
            raise error
        running.add(tile)
        time.sleep(0.01)
        running.remove(tile)

    with torch_threads(2):
        with pytest.raises(error):
            sweep(3, 5, work)
        assert torch.get_num_threads() == 2 and not running


def test_tiles_are_neither_tiny_nor_huge():
    with torch_threads(2):
        assert [tile_count(rows) for rows in (1, 300, 400, 900, 2048)] == [1, 1, 2, 3, 4]

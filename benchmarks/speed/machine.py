"""What the machine can do, and what a process has used of it."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from multiprocessing.connection import Connection
from timeit import repeat
from typing import Any


def alone(work: Callable[..., dict[str, Any]], *arguments: Any, seconds: float | None = None) -> dict[str, Any]:
    """The result of `work` in a new process, with that process's `peak_gib`. Empty if it takes over `seconds`."""
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=_measure, args=(sender, work, *arguments))
    process.start()
    sender.close()
    try:
        return results.recv() if results.poll(seconds) else {}
    except EOFError:
        raise SystemExit(f"{work.__name__} failed, or was killed for its memory.") from None
    finally:
        process.kill()
        process.join()


def peak_gib() -> float:
    """The most memory that this process has held. macOS counts it in bytes, Linux in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def matrix_rate() -> dict[str, float]:
    """The best rate of a large fp32 product, by whichever of torch's two CPU libraries is faster here."""
    import torch

    size = 2048
    left, right = torch.randn(2, size, size)
    products = [partial(torch.mm, left, right)]
    if torch.backends.mkldnn.is_available():
        products.append(partial(torch.nn.functional.linear, left.to_mkldnn(), right.to_mkldnn()))
    seconds = min(min(repeat(product, number=1, repeat=10)) for product in products)
    return {"gflops": 2 * size**3 / seconds / 1e9, "threads": torch.get_num_threads()}


def _measure(results: Connection, work: Callable[..., dict[str, Any]], *arguments: Any) -> None:
    with redirect_stdout(sys.stderr):
        results.send(work(*arguments) | {"peak_gib": peak_gib()})

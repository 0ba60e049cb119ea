"""What the machine can do, and what a process has used of it."""

import ctypes
import multiprocessing
import platform
import resource
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from timeit import repeat
from typing import Any


def alone(work: Callable[..., dict[str, Any]] | str, *arguments: Any, seconds: float | None = None) -> dict[str, Any]:
    """The result of `work` in a new process, with that process's `peak_gib`. Empty if it takes over `seconds`.

    Given as `module:function`, it is imported only there.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peft", "transformers.models.llama.modeling_llama"])  # Both trainers need them.
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=_measure, args=(sender, work, *arguments))
    process.start()
    sender.close()
    try:
        return results.recv() if results.poll(seconds) else {}
    except EOFError:
        raise SystemExit(f"{work} failed, or was killed for its memory.") from None
    finally:
        process.kill()
        process.join()


def peak_gib() -> float:
    """The most memory that this process has held. macOS counts it in bytes, Linux in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def keep_freed_memory() -> None:
    """glibc would hand large tensors back to the system, and touching new pages can take a quarter of TRL's update."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def matrix_rate() -> dict[str, float]:
    """The best rate of a large fp32 product, by the fastest here of torch's two CPU libraries and our kernel."""
    import torch

    from drillyard.engine.kernels.cpu import built_library, checked_kernels

    size = 2048
    left, right = torch.randn(2, size, size)
    ours = checked_kernels(built_library()).products.weights(right)
    products = [partial(torch.mm, left, right), partial(ours.multiply, left, torch.empty(size, size))]
    if torch.backends.mkldnn.is_available():
        products.append(partial(torch.nn.functional.linear, left.to_mkldnn(), right.to_mkldnn()))
    seconds = min(min(repeat(product, number=1, repeat=6)) for product in products)
    return {"gflops": 2 * size**3 / seconds / 1e9, "threads": torch.get_num_threads()}


def _measure(results: Connection, work: Callable[..., dict[str, Any]] | str, *arguments: Any) -> None:
    with redirect_stdout(sys.stderr):
        results.send((resolve_name(work) if isinstance(work, str) else work)(*arguments) | {"peak_gib": peak_gib()})

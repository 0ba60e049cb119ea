"""The processes of a run. Each runs the same code on its share of the work, and they meet only in these calls."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from drillyard.core.errors import InputError, RunError, describe

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

# How long a process waits for one that is alive but slower. One that has died is noticed at once.
_PATIENCE = timedelta(hours=2)
_BUCKET_BYTES = 1 << 26


class Cluster:
    """One process alone. Rank 0 is the main process: the only one that touches the run folder."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        return [value]

    def anyone(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` in the main process, and give its result, or its refusal, to all."""
        return work()

    def add_up(self, tensors: Sequence["Tensor"]) -> None:
        """Replace each tensor with its sum over the processes."""


ALONE = Cluster()


def join_cluster(device: str) -> Cluster:
    """The processes that torchrun or `accelerate launch` started along with this one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return ALONE
    if ":" in device:
        raise InputError(f'With several processes each takes its own device, so compute.device cannot be "{device}".')
    return _Processes(on_cpu=device not in ("auto", "cuda"))


class _Processes(Cluster):
    def __init__(self, *, on_cpu: bool) -> None:
        import torch
        from accelerate import PartialState

        with _contact():
            state = PartialState(cpu=on_cpu or not torch.cuda.is_available(), timeout=_PATIENCE)
            # Python objects travel by gloo even between GPUs: it tells a dead peer from a slow one, and NCCL does not.
            self._objects = torch.distributed.new_group(backend="gloo", timeout=_PATIENCE)
        self.rank, self.size = state.process_index, state.num_processes

    def gather(self, value: T) -> list[T]:
        from torch import distributed

        values: list[Any] = [None] * self.size
        with _contact():
            distributed.all_gather_object(values, value, self._objects)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        from torch import distributed

        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (InputError, RunError) as error:
                outcome[1] = error
        with _contact():
            distributed.broadcast_object_list(outcome, 0, self._objects)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def add_up(self, tensors: Sequence["Tensor"]) -> None:
        import torch

        for bucket in _buckets(tensors):
            joined = torch.cat([tensor.flatten() for tensor in bucket])
            with _contact():
                torch.distributed.all_reduce(joined)
            for tensor, total in zip(bucket, joined.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(total.view_as(tensor))


def _buckets(tensors: Sequence["Tensor"]) -> Iterator[list["Tensor"]]:
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        size += tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"Lost contact with another process of this run ({describe(error):.160}). The same command resumes."
        ) from error

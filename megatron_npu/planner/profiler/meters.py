"""Measure time and memory on a device."""

import itertools
import statistics
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_npu import backends


def now() -> float:
    """Wait for the device to finish its work, and return the time in seconds."""
    torch.cuda.synchronize()
    return time.perf_counter()


def largest(values: Sequence[float]) -> list[float]:
    """Return the maximum of each value over all ranks.

    Each rank waits for the slowest one, and the fullest one must fit.
    """
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, list(values))
    return [max(each) for each in zip(*gathered, strict=True)]


def medians(run: Callable[[], Sequence[float]], warm_up: int, repeats: int) -> list[float]:
    """Repeat `run`, which times its parts, and return each part's median on the slowest rank."""
    dist.barrier()
    runs = [run() for _ in range(warm_up + repeats)][warm_up:]
    return largest([statistics.median(each) for each in zip(*runs, strict=True)])


def timed(*parts: Callable[[], object]) -> list[float]:
    """Run the parts in turn, and return the seconds that each took."""
    marks = [now()]
    for part in parts:
        part()
        marks.append(now())
    return [end - start for start, end in itertools.pairwise(marks)]


class _HostMemory(TorchDispatchMode):
    """The CPU has no allocator to ask, so count the storages that operators make."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            self.held += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def _free(self, size: int) -> None:
        self.held -= size


def _storages(tree: Any) -> set[Any]:
    return {x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}


@contextmanager
def memory_meter() -> Iterator[Callable[[], tuple[int, int]]]:
    """Give a function that returns the bytes held now and at the peak, less those at the start."""
    host = _HostMemory() if backends.activate().name == "cpu" else None
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()

    def read() -> tuple[int, int]:
        if host:
            return host.held, host.peak
        return torch.cuda.memory_allocated() - start, torch.cuda.max_memory_allocated() - start

    with host or nullcontext():
        yield read

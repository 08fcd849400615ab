"""Megatron's timers, with fewer host syncs."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases

if TYPE_CHECKING:
    from megatron.core.timers import Timer, Timers


def elapsed(
    original: Callable[..., float], self: Timer, reset: bool = True, barrier: bool = False
) -> float:
    """Read a timer. A running one is stopped and restarted with one host sync in all."""
    if not self._started:
        return original(self, reset, barrier)
    if barrier:  # `stop` syncs with the device, which waits here for the other ranks
        torch.distributed.all_reduce(torch.zeros(1, device="cuda"), group=self._barrier_group)
    self.stop()
    seconds = original(self, reset)
    self._start_time, self._started = time.time(), True
    return seconds


def times_on_the_host(
    original: Callable[..., Any], self: Timers, names: list[str], *args: Any, **kwargs: Any
) -> Any:
    """Copy all ranks' times to the host at once, so that reading each is no host sync."""
    if torch.distributed.get_world_size() == 1 and self._timers.keys().isdisjoint(names):
        return torch.zeros(1, len(names), device="cpu")
    times = original(self, names, *args, **kwargs)
    return None if times is None else times.cpu()


def patch_timers(patcher: Patcher) -> None:
    """Make reading and logging the timers cheaper."""
    patcher.wrap(
        "megatron.core.timers.Timer.elapsed",
        elapsed,
        why="Reading a running timer takes four host syncs",
    )
    patcher.wrap(
        "megatron.core.timers.Timers._get_elapsed_time_all_ranks",
        times_on_the_host,
        why="Logging has a host sync per timer, even for one that never ran",
        releases=Releases(before="0.16"),
    )

"""Megatron's timers, with fewer waits for the device."""

import time
from collections.abc import Callable
from typing import Any

import torch

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def elapsed(
    original: Callable[..., float], self: Any, reset: bool = True, barrier: bool = False
) -> float:
    if not self._started:
        return original(self, reset, barrier)
    if barrier:  # `stop` waits for the device, which waits here for the other ranks
        torch.distributed.all_reduce(torch.zeros(1, device="cuda"), group=self._barrier_group)
    self.stop()
    seconds = original(self, reset)
    self._start_time, self._started = time.time(), True
    return seconds


def times_on_the_host(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    times = original(*args, **kwargs)
    return None if times is None else times.cpu()


def patch_timers(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.timers.Timer.elapsed",
        elapsed,
        why="Reading a running timer waits for the device four times",
    )
    patcher.wrap(
        "megatron.core.timers.Timers._get_elapsed_time_all_ranks",
        times_on_the_host,
        why="Logging waits for the device once per timer, even for one that never ran",
        releases=Releases(before="0.16"),
    )

"""Take Megatron back to the start of a step that was cut short."""

import copy
import importlib
from collections.abc import Iterator
from typing import Any

from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer.moe import moe_utils


class _Recorder:
    """Keeps a step's batches, which Megatron's iterator does only if it validates results."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches, self.taken = batches, 0
        self.kept: list[Any] = []

    def __next__(self) -> Any:
        if self.taken == len(self.kept):
            self.kept.append(next(self._batches))
        self.taken += 1
        return copy.copy(self.kept[self.taken - 1])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


class StepStart:
    def __init__(self, model: list[Any], data: Any) -> None:
        self._model, self._checks = model, dict(vars(get_rerun_state_machine()))
        iterators = data if isinstance(data, list) else [data]
        self._iterators = [iterator for iterator in iterators if iterator is not None]
        for iterator in self._iterators:
            if not isinstance(iterator.iterable, _Recorder):
                iterator.iterable = _Recorder(iterator.iterable)
            iterator.iterable.kept, iterator.iterable.taken = [], 0

    def go_back(self) -> None:
        for iterator in self._iterators:
            iterator.advance()
            iterator.iterable.taken = 0
        machine = vars(get_rerun_state_machine())
        machine.clear()
        machine.update(self._checks)
        timers = importlib.import_module("megatron.training").get_timers()
        for name, timer in timers._timers.items():
            if name != "interval-time" and timer._started:
                timer.stop()
        moe_utils.clear_aux_losses_tracker()
        for chunk in self._model:
            chunk.module.zero_grad()

    @staticmethod
    def drop_pending_collectives(model: list[Any]) -> None:
        for chunk in model:
            for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
                group.grad_reduce_handle = group.param_gather_handle = None
                if hasattr(group, "per_param_grad_ready_counts"):  # or a first step's would count
                    group.per_param_grad_ready_counts = {}

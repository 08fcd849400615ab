"""What a rank holds of the last finished step. Its twin in the job's other half holds it too.

A step's update needs the gradient norm, which needs every rank of that half and no other. So a
half that has lost no rank either takes the whole update or none of it.
"""

import threading
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_npu.errors import UnsupportedError
from megatron_npu.features.availability import progress
from megatron_npu.features.availability.progress import Progress


class State(NamedTuple):
    progress: Progress
    shards: list[Tensor]  # main weights and Adam's moments
    buffers: list[Tensor]


class Replica:
    def __init__(self, model: list[Any], optimizer: Any, scheduler: Any, keeps_copy: bool) -> None:
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.twin, self.keeps_copy = _twin(), keeps_copy
        # Held while the shards change, and while they are read from another thread.
        self.lock = threading.RLock()
        self.current: State | None = None  # None while the shards mix two steps
        self.previous: State | None = None
        self.finished = torch.cuda.Event()
        self._members = [m for m in optimizer.chained_optimizers if not m.is_stub_optimizer]

    def shards(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        for adam in (member.optimizer for member in self._members):
            params = [param for group in adam.param_groups for param in group["params"]]
            adam.create_state(params)
            tensors += [
                tensor for param in params for tensor in (param, *adam.state[param].values())
            ]
        return tensors

    def buffers(self) -> list[Tensor]:
        return [buffer for chunk in self.model for buffer in chunk.module.buffers()]

    def states(self) -> list[State]:
        return [state for state in (self.current, self.previous) if state]

    def mark_finished(self, reached: Progress) -> None:
        """Buffers are copied, since a router's bias changes before the update does."""
        shards = self.current.shards if self.current else self.shards()
        self.current = State(reached, shards, [buffer.clone() for buffer in self.buffers()])
        self.finished.record()

    @torch.no_grad()
    def before_update(self) -> None:
        """The caller holds the lock."""
        state, self.current = self.current, None
        if self.keeps_copy and state:
            older, self.previous = self.previous, None
            copies = older.shards if older else [torch.empty_like(t) for t in state.shards]
            torch._foreach_copy_(copies, state.shards)
            self.previous = state._replace(shards=copies)

    @torch.no_grad()
    def restore(self, state: State) -> None:
        """On all ranks at once: the weights are gathered from the main ones."""
        for ours, saved in zip(
            self.shards() + self.buffers(), state.shards + state.buffers, strict=True
        ):
            ours.copy_(saved)
        progress.restore(state.progress, self.optimizer, self.scheduler)
        for member in self._members:
            member._copy_main_params_to_model_params()
        for chunk in self.model:
            chunk.start_param_sync(force_sync=True)
        self.previous = None
        self.mark_finished(state.progress)


def _twin() -> int:
    def across(group: Any) -> int:
        ranks = dist.get_process_group_ranks(group)
        return ranks[(group.rank() + len(ranks) // 2) % len(ranks)]

    twin = across(parallel_state.get_data_parallel_group(with_context_parallel=True))
    if twin != across(parallel_state.get_expert_data_parallel_group()):
        raise UnsupportedError(
            "In this order of ranks the dense and the expert shards have different replicas, so "
            "high availability cannot pair them. Use Megatron's default order."
        )
    return twin

"""Redo a step in place after a memory error, with the damaged rank's state from its twin.

The ranks learn of the error through the job's store, since their collectives are stuck.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatron_npu.backends import recovery
from megatron_npu.features.availability.replica import Replica, State
from megatron_npu.features.availability.step import StepStart
from megatron_npu.log import from_this_rank

_PATIENCE = 60  # seconds for all ranks to take part; then torchrun restarts them
_LOOK_EVERY = 1.0  # seconds, for the sake of a store that serves thousands of ranks


class Repair:
    def __init__(self, replica: Replica, run: str) -> None:
        self._replica, self._run, self._round = replica, run, 0
        self._store = dist.distributed_c10d._get_default_store()
        self._step, self._needs_restart = -1, False
        self._stopped, self._is_over = threading.Event(), threading.Event()
        threading.Thread(
            target=self._watch, args=(torch.cuda.current_device(),), daemon=True
        ).start()

    def run_step(self, step: Callable[[], Any], iteration: int, data: Any) -> Any:
        start, has_been_redone = StepStart(self._replica.model, data), False
        while True:
            self._step = iteration
            try:
                result = step()
                if self._replica.keeps_copy:  # no rank leaves a step that another has to redo
                    dist.barrier()
                return result
            except RuntimeError as error:
                if is_damaged := recovery.is_memory_error(error):
                    self._replica.current = self._replica.previous = None
                    self._store.set(self._key("error"), str(iteration))
                if has_been_redone or not self._store.check([self._key("error")]):
                    raise
                if not self._repair(iteration, is_damaged):
                    raise
            start.go_back()
            has_been_redone = True

    def _watch(self, device: int) -> None:
        """Stop the device after an error, once no rank is still in the step before."""
        torch.cuda.set_device(device)
        while not self._is_over.wait(_LOOK_EVERY):
            error = self._key("error")
            try:
                is_due = self._store.check([error]) and self._step >= int(self._store.get(error))
                if is_due and not self._stopped.is_set() and error == self._key("error"):
                    if self._meet("in the step"):
                        self._stop_device()
                    self._stopped.set()
            except RuntimeError as problem:  # the store's node may be the one that is lost
                from_this_rank(f"online repair is off: {problem}")
                return

    def _stop_device(self) -> None:
        if not self._replica.finished.query():  # what is left of the update will be dropped
            self._replica.current = None
        self._needs_restart = True
        recovery.stop_device()

    def restart_device(self) -> None:
        """Nothing can be read from a stopped one."""
        if self._needs_restart:
            self._needs_restart = False
            recovery.restart_device()

    def stop(self) -> None:
        self._is_over.set()

    def _key(self, name: str) -> str:
        return f"megatron_npu/{self._run}/{self._round}/{name}"

    def _meet(self, place: str) -> bool:
        deadline = time.monotonic() + _PATIENCE
        arrived = self._store.add(key := self._key(place), 1)
        while arrived < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.1)
            arrived = self._store.add(key, 0)
        return arrived == dist.get_world_size()

    def _repair(self, iteration: int, is_damaged: bool) -> bool:
        replica = self._replica
        if not (self._stopped.wait(2 * _PATIENCE) and self._needs_restart):
            return False
        if is_damaged and not recovery.is_damage_in_tensors():
            from_this_rank(
                f"rank {dist.get_rank()} had a memory error outside PyTorch's memory. That cannot "
                "be repaired in place, so the job restarts."
            )
            return False
        is_in_step = iteration == int(self._store.get(self._key("error")))
        if not (is_in_step and self._meet("stopped")):
            return False
        recovery.resume_collectives()
        self.restart_device()
        self._round += 1
        self._stopped.clear()

        state = next((s for s in replica.states() if s.progress["iteration"] == iteration), None)
        reports: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(reports, (state is not None, is_damaged, replica.twin))
        if not all(has_state or reports[twin][0] for has_state, _, twin in reports):
            return False
        StepStart.drop_pending_collectives(replica.model)
        with replica.lock:
            replica.current = None
            replica.restore(self._from_the_twin_that_has_it(state, reports))
        if is_damaged:
            from_this_rank(
                f"rank {dist.get_rank()} had a memory error, and has its state back from rank "
                f"{replica.twin}. Iteration {iteration + 1} is redone."
            )
        return True

    @torch.no_grad()
    def _from_the_twin_that_has_it(self, state: State | None, reports: list[Any]) -> State:
        replica, twin = self._replica, self._replica.twin
        frozen = [p for chunk in replica.model for p in chunk.parameters() if not p.requires_grad]
        if state is None:
            received: list[Any] = [None]
            dist.recv_object_list(received, twin)
            state = State(received[0], replica.shards(), replica.buffers())
            for tensor in (*state.shards, *state.buffers, *frozen):
                dist.recv(tensor.detach(), twin)
        elif not reports[twin][0]:
            dist.send_object_list([tree_map_only(Tensor, Tensor.cpu, state.progress)], twin)
            for tensor in (*state.shards, *state.buffers, *frozen):
                dist.send(tensor.detach(), twin)
        return state

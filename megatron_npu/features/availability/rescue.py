"""Write a replica's state with no collective, and resume from what the ranks wrote."""

import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatron_npu.checkpoints.formats import rescue
from megatron_npu.errors import CheckpointError
from megatron_npu.features.availability.replica import Replica, State
from megatron_npu.log import from_this_rank, notice
from megatron_npu.settings import options

_LAYOUT = """tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size
    expert_model_parallel_size expert_tensor_parallel_size virtual_pipeline_model_parallel_size
    world_size transformer_impl moe_grouped_gemm"""
_PATIENCE = 5  # seconds for an update to finish, on the host and then on the device


def _layout() -> dict[str, Any]:
    return {name: getattr(options.parsed_arguments(), name) for name in _LAYOUT.split()}


class Dump:
    """May be called from any thread, and again."""

    def __init__(self, replica: Replica, run: Path) -> None:
        self._replica, self._run, self._rank = replica, run, dist.get_rank()
        self._layout, self._stream = _layout(), torch.cuda.Stream()
        self._written: set[int] = set()
        self._turn = threading.Lock()

    def __call__(self) -> None:
        with self._turn:  # or the caller might end the process while another thread writes
            self._write_whole_states()

    def _write_whole_states(self) -> None:
        replica = self._replica
        is_locked = replica.lock.acquire(timeout=_PATIENCE)
        try:
            # An update that never ends has left the shards torn, and only the copy whole.
            is_whole = is_locked and _has_happened(replica.finished)
            for state in filter(None, (replica.current if is_whole else None, replica.previous)):
                self._write(state)
        except Exception as error:  # the fault itself is what the run must report
            from_this_rank(
                f"rank {self._rank} could not write its state: {error}. Unless its replica can, "
                "the next run resumes the last regular checkpoint."
            )
        finally:
            if is_locked:
                replica.lock.release()

    def _write(self, state: State) -> None:
        if (iteration := state.progress["iteration"]) in self._written:
            return
        with torch.cuda.stream(self._stream):  # the main one may wait for the lost rank
            content = tree_map_only(
                Tensor, lambda x: x.detach().to("cpu", copy=True), state._asdict()
            )
        rescue.write(self._run, iteration, self._rank, content | {"layout": self._layout})
        self._written.add(iteration)
        from_this_rank(f"rank {self._rank} wrote its state of iteration {iteration}.")


def _has_happened(event: Any) -> bool:
    deadline = time.monotonic() + _PATIENCE
    while not event.query() and time.monotonic() < deadline:
        time.sleep(0.05)
    return event.query()


def newest_whole_state(replica: Replica, runs: list[Path], after: int) -> State | None:
    """On all ranks at once. `after` is the iteration of the last regular checkpoint."""
    found: list[Any] = [rescue.rescues_of(runs) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(found)
    for candidate in found[0]:
        if candidate.iteration <= after:
            break
        content = candidate.read([dist.get_rank(), replica.twin])
        # A file of any rank's shows the layout, where ours may be missing because of it.
        example = content or candidate.read(sorted(candidate.ranks))
        fits = not example or (
            example["layout"] == _layout() and (not content or _fits(content, replica))
        )
        verdict = torch.tensor([content is not None, fits], dtype=torch.int32, device="cuda")
        dist.all_reduce(verdict, dist.ReduceOp.MIN)
        is_complete, all_fit = verdict.tolist()
        if not all_fit:
            raise CheckpointError(
                f"{candidate.run} holds iteration {candidate.iteration} for another layout. "
                "Start once with the flags and the ranks that wrote it, or delete that folder."
            )
        if is_complete:
            notice(
                f"Resuming iteration {candidate.iteration}, which the survivors of a fault wrote."
            )
            return State(*(content[name] for name in State._fields))
        notice(f"The survivors' iteration {candidate.iteration} lacks both copies of a shard.")
    if runs:
        notice(
            "The last run did not end cleanly. Resuming the last regular checkpoint, at iteration "
            f"{after}: there is no whole state of a later one."
        )
    return None


def _fits(content: dict[str, Any], replica: Replica) -> bool:
    ours, saved = replica.shards() + replica.buffers(), content["shards"] + content["buffers"]
    return [t.shape for t in ours] == [t.shape for t in saved]

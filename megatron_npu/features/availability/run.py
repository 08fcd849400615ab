"""Keep a replica's state in step with Megatron's `pretrain`, from its set-up to its end."""

import functools
import importlib
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_npu import backends
from megatron_npu.backends import cluster, recovery
from megatron_npu.checkpoints.formats import rescue
from megatron_npu.features.availability import progress
from megatron_npu.features.availability.repair import Repair
from megatron_npu.features.availability.replica import Replica
from megatron_npu.features.availability.rescue import Dump, newest_whole_state
from megatron_npu.features.availability.watchdog import Watchdog
from megatron_npu.patching import holding, shadowing
from megatron_npu.patching.patcher import wrapped
from megatron_npu.settings import options

_until_the_end: ContextVar[ExitStack | None] = ContextVar("until_the_end", default=None)


class Run:
    """One attempt of a job on one rank. Until `stack` closes, it follows Megatron's steps."""

    def __init__(self, model: list[Any], optimizer: Any, scheduler: Any, stack: ExitStack) -> None:
        flags, training = options.parsed_arguments(), _training()
        self._replica = Replica(
            model, optimizer, scheduler, flags.enable_optimizer_state_local_copy
        )
        self._flops, self._step_flops = getattr(progress.counters(), progress.FLOPS), 0.0
        self._iteration = progress.counters().iteration
        self._counted: int | None = None
        self._folder = self._resume(Path(flags.save))
        self._replica.mark_finished(self._progress())

        self._write = Dump(self._replica, self._folder)
        on_npu = backends.activate().name == "npu"
        self._repair = Repair(self._replica, self._folder.name) if on_npu else None
        seconds = getattr(flags, "distributed_timeout_seconds_after_init", None)
        timeout = seconds or flags.distributed_timeout_minutes * 60
        stall = (cluster.longest_wait(timeout) if on_npu else timeout) / 2
        self._watchdog = Watchdog(self._dump, stall)
        stack.push(self._end)
        for owner, name, wrapper in (
            (training, "train_step", self._train_step),
            (training, "num_floating_point_operations", self._count_flops),
            (training, "save_checkpoint", self._save),
            (optimizer, "step", self._optimizer_step),
            (optimizer, "step_with_ready_grads", self._update),
        ):
            stack.enter_context(shadowing(owner, **{name: wrapped(getattr(owner, name), wrapper)}))

    def _resume(self, save: Path) -> Path:
        """Take up what a fault left, as a regular checkpoint. Return this run's own folder."""
        replica, flags = self._replica, options.parsed_arguments()
        shared: list[Any] = [rescue.runs_in(save), save / rescue.FOLDER / uuid.uuid4().hex[:12]]
        dist.broadcast_object_list(shared)
        earlier, folder = shared
        if state := newest_whole_state(replica, earlier, after=self._iteration):
            replica.restore(state)
            self._iteration, self._flops = state.progress["iteration"], state.progress["flops"]
            vars(progress.counters()).update(
                {"iteration": self._iteration, progress.FLOPS: self._flops}
            )
            training = _training()
            training.save_checkpoint(
                self._iteration, replica.model, replica.optimizer, replica.scheduler, self._flops
            )
            if flags.async_save:
                training.maybe_finalize_async_save(blocking=True)
        if dist.get_rank() == 0:
            folder.mkdir(parents=True)
            rescue.prune(folder)
        dist.barrier()
        return folder

    def _dump(self) -> None:
        if self._repair:
            self._repair.restart_device()
        self._write()

    def _progress(self) -> progress.Progress:
        replica = self._replica
        return progress.capture(self._iteration, self._flops, replica.optimizer, replica.scheduler)

    def _train_step(
        self, original: Callable[..., Any], forward_step: Any, data: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._watchdog.between_steps()
        counters = progress.counters()
        self._iteration = getattr(counters, "curr_iteration", counters.iteration)
        if state := self._replica.current:  # evaluation and skipped iterations move the counters
            self._replica.current = state._replace(progress=self._progress())
        step = functools.partial(original, forward_step, data, *args, **kwargs)
        return self._repair.run_step(step, self._iteration, data) if self._repair else step()

    def _save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if dist.get_rank() == 0:
            rescue.prune(self._folder)

    def _count_flops(self, original: Callable[..., float], *args: Any, **kwargs: Any) -> float:
        """Megatron asks once after each step, and again for its log."""
        flops = original(*args, **kwargs)
        if self._counted != self._iteration:
            self._counted, self._step_flops = self._iteration, flops
            self._flops += flops
        return flops

    def _optimizer_step(self, original: Callable[[], Any]) -> Any:
        self._holding = ExitStack()
        with self._holding:
            result = original()
            reached = self._progress()
            progress.count_the_step(reached, self._step_flops, has_updated=result[0])
            with self._replica.lock:
                self._replica.mark_finished(reached)
        return result

    def _update(self, original: Callable[[], bool]) -> bool:
        # Queued behind a collective that never ends, the update would look begun.
        torch.cuda.current_stream().synchronize()
        self._holding.enter_context(self._replica.lock)
        self._replica.before_update()
        return original()

    def _end(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        if not is_clean:
            if error and recovery.is_memory_error(error):
                self._replica.current = self._replica.previous = None
            self._dump()
        self._watchdog.stop()
        if self._repair:
            self._repair.stop()
        if is_clean:
            dist.barrier()  # so that the last checkpoint is whole
            if dist.get_rank() == 0:
                shutil.rmtree(self._folder, ignore_errors=True)


def _training() -> Any:
    return importlib.import_module("megatron.training.training")


@contextmanager
def watching() -> Iterator[None]:
    """Goes around `pretrain`. A run that starts within it writes its state if a fault ends it."""
    with ExitStack() as stack:
        stack.enter_context(holding(_until_the_end, stack))
        yield


def start(model: list[Any], optimizer: Any, scheduler: Any) -> None:
    """Take up what an earlier fault left, and follow the steps from here on."""
    stack = _until_the_end.get()
    is_on = options.value(options.parsed_arguments(), "enable_high_availability")
    if is_on and optimizer and stack is not None:
        Run(model, optimizer, scheduler, stack)

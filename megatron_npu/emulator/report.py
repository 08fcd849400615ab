"""`emulate --report`: a process ends by printing its tally, in all and for one iteration."""

import atexit
import contextlib
import copy
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from megatron_npu.emulator.hccl.communicator import COMMUNICATORS
from megatron_npu.emulator.tally import Counts, Tally
from megatron_npu.patching.import_hook import ImportHook
from megatron_npu.patching.patcher import wrapped

# Earlier iterations also build the optimizer's state and fill caches.
_STEADY_STEP = 4
_OPERATORS_SHOWN = 15
_MEGATRONS_LOOP = "megatron.training.training"


class _Report:
    def __init__(self) -> None:
        self.tally = Tally()
        self._marks: list[Counts] = []
        self._pacemaker: int | None = None

    def mark_step(self, stepper: Any, *_: Any) -> None:
        """Note the counts at the start of a step, until the steps have become steady."""
        # The first to step sets the pace: Megatron's loop, else one of a model's optimizers.
        self._pacemaker = self._pacemaker or id(stepper)
        if id(stepper) == self._pacemaker and len(self._marks) < _STEADY_STEP:
            self._marks.append(copy.deepcopy(self.tally.counts))

    @contextlib.contextmanager
    def following_megatrons_loop(self) -> Iterator[None]:
        """Wrap Megatron's `train_step` once it is imported, so that it marks the steps.

        Its optimizers would not do, because they skip a step when fp16 overflows.
        """

        def marking(train_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.mark_step(train_step)
            return train_step(*args, **kwargs)

        yield
        loop: Any = sys.modules[_MEGATRONS_LOOP]
        loop.train_step = wrapped(loop.train_step, marking)

    def print(self) -> None:
        self.tally.__exit__(None, None, None)
        shown = self.tally.counts
        if not shown.operations:  # a launcher
            return
        lines = [
            f"megatron-npu: report of rank {os.environ.get('RANK', '0')} on the emulator",
            f"Peak device memory: {_peak_memory()}",
            f"Whole run: {_totals(shown)}",
        ]
        steps = len(self._marks)
        if steps > 1:
            shown = self._marks[-1] - self._marks[-2]
            lines.append(f"One iteration, from step {steps - 1} to step {steps}: {_totals(shown)}")
        lines.append("Commonest operations:")
        lines += [f"{n:8}  {name}" for name, n in shown.operations.most_common(_OPERATORS_SHOWN)]
        lines.append("Host syncs:" if shown.waits else "Host syncs: none")
        lines += [f"{n:8}  {cause}  {line}" for (cause, line), n in shown.waits.most_common()]
        lines.append("On the AI CPU:" if shown.on_ai_cpu else "On the AI CPU: none")
        lines += [f"{n:8}  {what}  {line}" for (what, line), n in shown.on_ai_cpu.most_common()]
        lines += _communicators()
        sys.stderr.write("\n".join(lines) + "\n")  # in one piece, since ranks end together


def _totals(counts: Counts) -> str:
    return f"{counts.operations.total()} operations, {counts.waits.total()} host syncs"


def _communicators() -> list[str]:
    made = list(COMMUNICATORS.values())
    sizes = [each.held_megabytes for each in made]
    lines = [f"HCCL communicators: {len(made)}, with {sum(sizes)} MB beside the peak device memory"]
    for each, size in zip(made, sizes, strict=True):
        group = f"{each.label or 'ranks'} {each.global_ranks}"
        lines.append(f"{size:5} MB  {group}  first used at {each.first_use}")
    return lines if made else []


def _peak_memory() -> str:
    npu = torch.get_device_module("npu")
    allocated, reserved = npu.max_memory_allocated() / 2**20, npu.max_memory_reserved() / 2**20
    return f"{allocated:.1f} MiB allocated, {reserved:.1f} MiB reserved"


def install() -> None:
    """Start counting, and have the process print its report as it exits."""
    report = _Report()
    report.tally.__enter__()
    register_optimizer_step_post_hook(report.mark_step)
    ImportHook(lambda name: name == _MEGATRONS_LOOP, report.following_megatrons_loop).install()
    atexit.register(report.print)

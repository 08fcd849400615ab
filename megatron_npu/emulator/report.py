"""`emulate --report`: a process ends by printing its tally, in all and for one iteration."""

import atexit
import os
import sys
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from megatron_npu.emulator.tally import Counts, Tally

# Earlier iterations also build the optimizer's state and fill caches.
_STEADY_STEP = 4
_OPERATORS_SHOWN = 15


class _Report:
    def __init__(self) -> None:
        self.tally = Tally()
        self._marks: list[Counts] = []
        self._pacemaker: int | None = None

    def mark_step(self, optimizer: Any, *_: Any) -> None:
        # A model may have several optimizers, each of which steps once an iteration.
        self._pacemaker = self._pacemaker or id(optimizer)
        if id(optimizer) == self._pacemaker and len(self._marks) < _STEADY_STEP:
            self._marks.append(self.tally.counts - Counts())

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
        if (steps := len(self._marks)) > 1:
            shown = self._marks[-1] - self._marks[-2]
            lines.append(f"Iteration from optimizer step {steps - 1} to {steps}: {_totals(shown)}")
        lines.append("Commonest operations:")
        lines += [f"{n:8}  {name}" for name, n in shown.operations.most_common(_OPERATORS_SHOWN)]
        lines.append("Host waits:" if shown.waits else "Host waits: none")
        lines += [f"{n:8}  {cause}  {line}" for (cause, line), n in shown.waits.most_common()]
        sys.stderr.write("\n".join(lines) + "\n")  # in one piece, since ranks end together


def _totals(counts: Counts) -> str:
    return f"{counts.operations.total()} operations, {counts.waits.total()} host waits"


def _peak_memory() -> str:
    npu = torch.get_device_module("npu")
    allocated, reserved = npu.max_memory_allocated() / 2**20, npu.max_memory_reserved() / 2**20
    return f"{allocated:.1f} MiB allocated, {reserved:.1f} MiB reserved"


def install() -> None:
    report = _Report()
    report.tally.__enter__()
    register_optimizer_step_post_hook(report.mark_step)
    atexit.register(report.print)

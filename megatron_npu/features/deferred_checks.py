"""Keep Megatron's checks for NaN and infinity on the device, and read them once per step.

Megatron checks the loss of each micro-batch and the gradients of each bucket, with two host syncs
each. We collect those values, and hand them to its rerun state machine only if one is not finite on
some rank.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.rerun_state_machine import RerunMode, RerunState
from torch import Tensor

if TYPE_CHECKING:
    from megatron.core.rerun_state_machine import RerunStateMachine


class DeferredChecks:
    """Stands in for `validate_result` during one forward and backward pass."""

    def __init__(self, validate: Callable[..., None]) -> None:
        self._validate = validate
        self.results: list[Tensor] = []
        self._calls: list[Callable[[], None]] = []

    def __call__(
        self, result: Any, rejection_func: Callable[[Any], Any], *args: Any, **kwargs: Any
    ) -> None:
        is_scalar = isinstance(result, Tensor) and result.numel() == 1
        if is_scalar and rejection_func in (torch.isnan, torch.isinf) and kwargs.get("fatal"):
            result = result.detach()
            self.results.append(result.cuda().float().reshape(1))
            call = functools.partial(self._validate, result, rejection_func, *args, **kwargs)
            self._calls.append(call)
        else:
            self.run()  # in order, since Megatron heeds only the first that fails
            self._validate(result, rejection_func, *args, **kwargs)

    def failed_anywhere(self, known_here: bool) -> bool:
        """Whether a check has failed on any rank. This takes one all-reduce and one host sync."""
        if known_here or not self.results:
            passed = torch.full((), not known_here, dtype=torch.int32, device="cuda")
        else:
            passed = torch.cat(self.results).isfinite().all().int()
        torch.distributed.all_reduce(passed, torch.distributed.ReduceOp.MIN)
        return not passed.item()

    def run(self) -> None:
        """Hand the collected checks to Megatron, in their order."""
        calls = self._calls
        self._calls, self.results = [], []
        for call in calls:
            call()


def start(machine: RerunStateMachine) -> None:
    """Defer the checks of the pass that is about to run, if the machine's mode allows that."""
    if _may_defer(machine):
        machine.validate_result = DeferredChecks(machine.validate_result)


def finish(machine: RerunStateMachine) -> bool:
    """Read the checks of the pass that has run, and return True if they complete the step.

    Otherwise none were deferred, or the machine has now seen them and decides about a rerun.
    """
    checks = vars(machine).get("validate_result")
    if not isinstance(checks, DeferredChecks):
        return False
    del machine.validate_result
    if machine.state == RerunState.INITIAL_RUN and not _needs_a_look(machine, checks):
        machine.state = RerunState.NOT_RUNNING_YET
        return True
    checks.run()
    if machine.mode == RerunMode.DISABLED:
        raise RuntimeError(
            "The loss or a gradient is not finite. The log of the rank that met it says which."
        )
    return False


def _needs_a_look(machine: RerunStateMachine, checks: DeferredChecks) -> bool:
    if machine.mode == RerunMode.DISABLED:
        return checks.failed_anywhere(known_here=False)
    # Megatron's first check logs that validation is on.
    is_first = bool(checks.results) and not machine.logged_sdc_enabled
    return checks.failed_anywhere(known_here=machine.rerun_requested or is_first)


def _may_defer(machine: RerunStateMachine) -> bool:
    return (
        machine.mode != RerunMode.REPORT_DETERMINISM_STATS
        and not machine.error_injector.error_injection_rate
        and "validate_result" not in vars(machine)
        and torch.distributed.is_initialized()
    )

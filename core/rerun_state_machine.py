"""Checks for NaN and infinity stay on the device, and are read once, before the optimizer steps."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.rerun_state_machine import RerunMode, RerunState
from torch import Tensor

from megatron_npu.patching import Patcher


class DeferredChecks:
    """Stands in for `validate_result` during one forward and backward pass."""

    def __init__(self, validate: Callable[..., None]) -> None:
        self._validate = validate
        self.results: list[Tensor] = []
        self._calls: list[Callable[[], None]] = []

    def __call__(self, result: Any, rejection_func: Any, *args: Any, **kwargs: Any) -> None:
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
        if known_here or not self.results:
            passed = torch.full((), not known_here, dtype=torch.int32, device="cuda")
        else:
            passed = torch.cat(self.results).isfinite().all().int()
        torch.distributed.all_reduce(passed, torch.distributed.ReduceOp.MIN)
        return not passed.item()

    def run(self) -> None:
        calls, self._calls, self.results = self._calls, [], []
        for call in calls:
            call()


def should_run_forward_backward(
    original: Callable[[Any, Any], bool], self: Any, data_iterator: Any
) -> bool:
    """Called before each pass and after it. Megatron sees the checks only if one has failed."""
    if isinstance(checks := vars(self).get("validate_result"), DeferredChecks):
        del self.validate_result
        if self.state == RerunState.INITIAL_RUN and not _needs_a_look(self, checks):
            self.state = RerunState.NOT_RUNNING_YET
            return False
        checks.run()
        if self.mode == RerunMode.DISABLED:
            raise RuntimeError(
                "The loss or a gradient is not finite. The log of the rank that met it says which."
            )
    should_run = original(self, data_iterator)
    if should_run and _may_defer(self):
        self.validate_result = DeferredChecks(self.validate_result)
    return should_run


def _needs_a_look(machine: Any, checks: DeferredChecks) -> bool:
    if machine.mode == RerunMode.DISABLED:
        return checks.failed_anywhere(known_here=False)
    # Megatron's first check logs that validation is on.
    is_first = bool(checks.results) and not machine.logged_sdc_enabled
    return checks.failed_anywhere(known_here=machine.rerun_requested or is_first)


def _may_defer(machine: Any) -> bool:
    return (
        machine.mode != RerunMode.REPORT_DETERMINISM_STATS
        and not machine.error_injector.error_injection_rate
        and "validate_result" not in vars(machine)
        and torch.distributed.is_initialized()
    )


def patch_rerun_state_machine(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.rerun_state_machine.RerunStateMachine.should_run_forward_backward",
        should_run_forward_backward,
        why="The checks for NaN make the host wait twice per micro-batch and per bucket",
    )

"""The rerun state machine, whose checks for NaN and infinity wait for the end of the pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu.features import deferred_checks
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.rerun_state_machine import RerunStateMachine


def should_run_forward_backward(
    original: Callable[[Any, Any], bool], self: RerunStateMachine, data_iterator: Any
) -> bool:
    """Say whether to run a forward and backward pass. Megatron asks before and after each."""
    if deferred_checks.finish(self):
        return False
    should_run = original(self, data_iterator)
    if should_run:
        deferred_checks.start(self)
    return should_run


def patch_rerun_state_machine(patcher: Patcher) -> None:
    """Read the checks once per step."""
    patcher.wrap(
        "megatron.core.rerun_state_machine.RerunStateMachine.should_run_forward_backward",
        should_run_forward_backward,
        why="The checks for NaN have two host syncs per micro-batch and per bucket",
    )

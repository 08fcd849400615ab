"""The step in which one micro-batch's forward pass hides another's all-to-all, and vice versa.

It bypasses the schedules' `forward_step` and the block's `forward`, so it gets their patches too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from megatron_npu import compat
from megatron_npu.features import loss_weights, micro_batch
from megatron_npu.features.offload import activations
from megatron_npu.features.summary import Summary, summary_of
from megatron_npu.ops.cache import one_forward_pass
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


def combined_step(
    summary: Summary,
    original: Callable[..., Any],
    forward_step_func: Callable[..., Any],
    data_iterator: Iterator[Any] | None,
    f_model: nn.Module | None,
    num_microbatches: int,
    input_tensor: Any,
    forward_data_store: list[Any],
    b_model: nn.Module | None,
    b_input_tensor: Any,
    b_output_tensor: Any,
    b_output_tensor_grad: Any,
    config: TransformerConfig,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run the step, with the forward micro-batch's padding known and its losses weighed."""
    forward = f_model, num_microbatches, input_tensor, forward_data_store
    rest = *forward, b_model, b_input_tensor, b_output_tensor, b_output_tensor_grad, config, *args
    if f_model is None:
        return original(forward_step_func, data_iterator, *rest, **kwargs)
    activations.expect(config, num_microbatches)
    with (
        micro_batch.reading(data_iterator) as batches,
        loss_weights.corrected(forward_step_func, config) as step,
        one_forward_pass(),
    ):
        results = original(step, batches, *rest, **kwargs)
    summary.log_once(config)
    return results


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.pipeline_parallel.combined_1f1b.combined_forward_backward_step",
        functools.partial(combined_step, summary_of(patcher)),
        why="A micro-batch's losses would depend on its padding and on context parallelism",
        releases=compat.HAS_COMBINED_1F1B,
    )

"""The forward step of Megatron's schedules, through which every script's micro-batches pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from megatron_npu.features import loss_weights, micro_batch
from megatron_npu.features.offload import activations
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


def forward_step(
    original: Callable[..., Any],
    forward_step_func: Callable[..., Any],
    data_iterator: Iterator[Any] | None,
    model: nn.Module,
    num_microbatches: int,
    input_tensor: Tensor | list[Tensor] | None,
    forward_data_store: list[Any],
    config: TransformerConfig,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run one micro-batch forward, with its padding known and its losses weighed as on one rank."""
    activations.expect(config, num_microbatches)
    rest = model, num_microbatches, input_tensor, forward_data_store, config, *args
    with (
        micro_batch.reading(data_iterator) as batches,
        loss_weights.corrected(forward_step_func, config) as step,
    ):
        return original(step, batches, *rest, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.pipeline_parallel.schedules.forward_step",
        forward_step,
        why="A micro-batch's losses would depend on its padding and on context parallelism",
    )

"""Run one forward pass through the pipeline stages, with no schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel


def through_stages(
    model: GPTModel,
    shape: Sequence[int],
    forward: Callable[[], Tensor],
    result_shape: Sequence[int],
) -> Tensor:
    """Call `forward` on each stage in turn, for tokens of this `shape`.

    Return what it gives on the last stage, in fp32 on every rank's host.
    """
    group, config = parallel_state.get_pipeline_model_parallel_group(), model.config
    stages, (rows, count) = dist.get_process_group_ranks(group), shape
    if not model.pre_process:
        dtype = torch.float32 if config.fp32_residual_connection else config.params_dtype
        hidden = torch.empty(count, rows, config.hidden_size, dtype=dtype, device="cuda")
        dist.recv(hidden, stages[group.rank() - 1], group)
        model.set_input_tensor(hidden)
    output = forward()
    if model.post_process:
        result = output.float().contiguous()
    else:
        dist.send(output.contiguous(), stages[group.rank() + 1], group)
        result = torch.empty(*result_shape, device="cuda")
    if len(stages) > 1:
        dist.broadcast(result, stages[-1], group)
    return result.cpu()

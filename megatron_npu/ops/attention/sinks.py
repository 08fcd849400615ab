"""Attention sinks from the softmax statistics, for a form of attention that has none of its own.

A sink is one more logit in each softmax, whose weight goes to no value.
"""

import torch
from torch import Tensor

from megatron_npu.ops.attention.spec import Attended


def with_sinks(part: Attended, sinks: Tensor) -> Attended:
    """Return what attention gives with these sinks. It overwrites the output of `part`."""
    maximum = torch.maximum(part.maximum, sinks.to(part.maximum.dtype))
    of_keys = part.total * (part.maximum - maximum).exp()
    total = of_keys + (sinks - maximum).exp()
    output = part.output.contiguous().mul_((of_keys / total)[..., None])
    return Attended(output, maximum, total, part.random_state)


def gradient_of_sinks(grad: Tensor, attended: Attended, sinks: Tensor) -> Tensor:
    along_output = (grad.to(attended.total.dtype) * attended.output).sum(-1)
    return -((sinks - attended.maximum).exp() / attended.total * along_output).sum((0, 1))

"""Megatron's fused bias and GELU, as one operator."""

import torch.nn.functional as F
from torch import Tensor

from megatron_npu.patching import Patcher


def bias_gelu_impl(input: Tensor, bias: Tensor) -> Tensor:
    """Add the bias and apply the tanh form of GELU, which is what this fusion means."""
    return F.gelu(input + bias, approximate="tanh")


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.fusions.fused_bias_gelu.bias_gelu_impl",
        bias_gelu_impl,
        why="One GELU operator, where the uncompiled formula takes nine",
    )

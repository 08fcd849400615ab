"""LayerNorm over the last dimension. `F.layer_norm` is one kernel on every backend, NPUs too."""

import torch.nn.functional as F
from torch import Tensor

from megatron_npu.ops import usage
from megatron_npu.ops.dispatch import accumulation_type


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, *, fused: bool = True
) -> Tensor:
    """Return the normalized input, from one kernel or, unless `fused`, from plain operators."""
    if fused:
        usage.ran("layer_norm", "native_layer_norm")
        if x.is_cpu and x.element_size() == 2:  # the CPU would sum the weight's gradient in 16 bits
            return layer_norm(x.float(), weight.float(), bias.float(), eps).to(x.dtype)
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    wide = x.to(accumulation_type(x))
    centered = wide - wide.mean(-1, keepdim=True)
    rstd = (centered.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (centered * rstd * weight + bias).to(x.dtype)

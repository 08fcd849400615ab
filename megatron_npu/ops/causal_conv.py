"""The short depthwise causal convolution of a gated delta net, as a sum of shifted products.

That form also keeps packed documents apart, which `conv1d` cannot.
"""

import torch.nn.functional as F
from torch import Tensor

from megatron_npu.ops.dispatch import accumulation_type
from megatron_npu.ops.recomputed import recomputed


def causal_conv_silu(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, documents: Tensor | None = None
) -> Tensor:
    """Convolve [batch, positions, channels] with [channels, taps], and apply SiLU.

    `documents` has the number of each position's document. Backward keeps only the inputs.
    """
    return recomputed(_convolve, x, weight, bias, documents)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None) -> Tensor:
    taps = weight.to(accumulation_type(x)).t().flip(0)  # by the distance back
    total = x * taps[0] if bias is None else x * taps[0] + bias
    for distance in range(1, min(len(taps), x.shape[1])):
        earlier = x[:, :-distance]
        if documents is not None:
            earlier = earlier * (documents[:, distance:] == documents[:, :-distance]).unsqueeze(-1)
        total = total + F.pad(earlier, (0, 0, distance, 0)) * taps[distance]
    return F.silu(total).to(x.dtype)

"""Hold an fp32 weight exactly as its bf16 copy and 16 more bits.

A remainder is the signed distance between the two in units of fp32's last place. For it to fit in
16 bits, a tie must round away from zero, where a cast would round it to even.
"""

import torch
from torch import Tensor

from megatron_npu.ops.cache import constant

_HALF_OF_A_PLACE = 1 << 15  # of bf16's last one
_BITS_OF_BF16 = -(1 << 16)


def split(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return fp32 weights rounded to values that bf16 holds, and their remainders in int32."""
    bits = weights.view(torch.int32)
    # With a Python integer, CANN would compute in int64.
    half, mask = constant((_HALF_OF_A_PLACE, _BITS_OF_BF16), torch.int32, weights.device)
    rounded = (bits + half).bitwise_and_(mask)
    return rounded.view(torch.float32), bits - rounded


def join(rounded: Tensor, remainders: Tensor) -> Tensor:
    """Return the fp32 weights that these bf16 ones and their remainders stand for."""
    return rounded.float().view(torch.int32).add_(remainders.int()).view(torch.float32)

"""RMSNorm."""

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registration import kernel, require, require_float, require_like


def _normalised_dims(x: Tensor, gamma: Tensor) -> tuple[int, ...]:
    require_float("input", x)
    require(2 <= x.dim() <= 8, "input", "have 2 to 8 dimensions")
    require(gamma.dtype in (x.dtype, torch.float32), "gamma", "be fp32 or of the input's dtype")
    is_trailing = gamma.dim() > 0 and x.shape[-gamma.dim() :] == gamma.shape
    require(is_trailing, "gamma", "have the shape of the input's last dimensions")
    return tuple(range(-gamma.dim(), 0))


@kernel
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return the normalized input, and the reciprocal of each row's RMS in fp32."""
    dims, x = _normalised_dims(input, gamma), input.float()
    rstd = ((x * x).mean(dims, keepdim=True) + epsilon) ** -0.5
    return (x * rstd * gamma.float()).to(input.dtype), rstd


@kernel
def npu_rms_norm_backward(
    dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradient of the input, and that of `gamma` in fp32."""
    dims, x = _normalised_dims(input, gamma), input.float()
    require_like("dy", dy, input)
    require(rstd.dtype == torch.float32, "rstd", "be fp32")
    scaled = dy.float() * gamma.float()
    dx = scaled * rstd - x * rstd**3 * (scaled * x).mean(dims, keepdim=True)
    return dx.to(input.dtype), (dy.float() * x * rstd).sum_to_size(gamma.shape)

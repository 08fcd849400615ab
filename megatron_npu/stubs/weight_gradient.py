"""A stand-in for apex's `fused_weight_gradient_mlp_cuda`, for gradient accumulation fusion."""

import functools

from torch import Tensor

from megatron_npu.ops.delayed import now_or_later
from megatron_npu.ops.main_grad import add_product_


def wgrad_gemm_accum_fp32(total_input: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """Add a linear layer's weight gradient to `main_grad`, in place."""
    inputs = total_input.reshape(-1, total_input.shape[-1])
    grads = grad_output.reshape(-1, grad_output.shape[-1]).t()
    now_or_later(main_grad, functools.partial(add_product_, main_grad, grads, inputs))


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32

"""apex's `fused_weight_gradient_mlp_cuda`: add a linear layer's weight gradient to `main_grad`."""

from torch import Tensor


def wgrad_gemm_accum_fp32(total_input: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    inputs = total_input.reshape(-1, total_input.shape[-1])
    grads = grad_output.reshape(-1, grad_output.shape[-1]).t()
    if main_grad.dtype == inputs.dtype:
        main_grad.addmm_(grads, inputs)
    else:
        # Atlas A2 and A3 have no product of 16-bit operands that accumulates in fp32.
        main_grad.add_(grads @ inputs)


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32

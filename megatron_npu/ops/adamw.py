"""One AdamW step, in place, over tensors of one device and dtype."""

import math

import torch
from torch import Tensor

from megatron_npu.ops.dispatch import FLOAT_TYPES


def adamw_(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    fused: bool = True,
) -> None:
    """Update the parameters and both moments in place. `step` counts from 1.

    The caller must skip a step that has overflowed, because the NPU's kernel cannot.
    """
    beta1, beta2 = betas
    # The kernels walk raw memory, so they need one layout.
    tensors = (*params, *grads, *exp_avgs, *exp_avg_sqs)
    if fused and params[0].dtype in FLOAT_TYPES and all(t.is_contiguous() for t in tensors):
        steps = [torch.full((1,), step, dtype=torch.float32, device=params[0].device)] * len(params)
        torch._fused_adamw_(
            params,
            grads,
            exp_avgs,
            exp_avg_sqs,
            [],
            steps,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=weight_decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
        )
        return
    for param, grad, exp_avg, exp_avg_sq in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        exp_avg.lerp_(grad, 1 - beta1)
        exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denominator = exp_avg_sq.sqrt().div_(math.sqrt(1 - beta2**step)).add_(eps)
        param.mul_(1 - lr * weight_decay)
        param.addcdiv_(exp_avg, denominator, value=-lr / (1 - beta1**step))

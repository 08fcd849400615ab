"""Look up rows of an embedding table."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.main_grad import main_grad_of


def embedding(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `weight[rows]`. Where it can, backward adds straight to the weight's `main_grad`."""
    # In 16 bits, adding token by token would round a common token's gradient away.
    is_fp32 = getattr(main_grad_of(weight), "dtype", None) == torch.float32
    if not is_fp32 or torch.are_deterministic_algorithms_enabled():
        return F.embedding(rows, weight)
    return _Embedding.apply(rows, weight)


class _Embedding(torch.autograd.Function):
    """Touches only the rows that were read, where autograd would fill and add a whole table."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.main_grad = main_grad_of(weight)
        return F.embedding(rows, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        (rows,) = ctx.saved_tensors
        grads = grad.reshape(rows.numel(), -1).float()
        ctx.main_grad.index_add_(0, rows.reshape(-1), grads)
        return None, None

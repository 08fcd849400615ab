"""Grouped GEMM: multiply each group of rows by its own matrix.

torch_npu's kernel has no derivative, so the backward pass is written here.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.backends import npu
from megatron_npu.ops import flat
from megatron_npu.ops.delayed import now_or_later
from megatron_npu.ops.dispatch import takes_npu_kernel
from megatron_npu.ops.groups import Groups
from megatron_npu.ops.main_grad import main_grad_of, takes_16_bit_gemms
from megatron_npu.ops.trial import Draw, Trial

_LONGEST_STACK, _LONGEST_LIST = 1024, 128
_ONE_RESULT = 3  # split_item
_SPLIT_ROWS, _SPLIT_INNER = 0, 2  # group_type


def grouped_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    groups: Groups,
    *,
    accumulate: bool = False,
    fused: bool = True,
) -> Tensor:
    """Multiply x [rows, k] by a weight [n, k] per group, into [rows, n], and copy no weight.

    With `accumulate`, backward adds the weights' gradients to their `main_grad`.
    """
    return _GroupedLinear.apply(x.contiguous(), groups, accumulate, fused, *weights)


def grouped_matmul(x: Tensor, stack: Tensor, groups: Groups, *, fused: bool = True) -> Tensor:
    """Multiply x [rows, k] by a stack [groups, k, n], into [rows, n]."""
    return _GroupedMatmul.apply(x.contiguous(), stack, groups, fused)


def as_stack(tensors: Sequence[Tensor]) -> Tensor | None:
    """Return tensors of one shape as one more dimension, if that takes no copy."""
    whole = flat.span(tensors)
    return None if whole is None else whole.view(len(tensors), *tensors[0].shape)


def _stacked_if_possible(weights: Sequence[Tensor]) -> Tensor | Sequence[Tensor]:
    stack = as_stack(weights)
    return weights if stack is None else stack


def _takes_kernel(x: Tensor, weights: Tensor | Sequence[Tensor]) -> bool:
    def limits() -> dict[str, bool]:
        is_stack = isinstance(weights, Tensor)
        return {
            f"torch_npu {npu.GROUPED_BACKWARD} or later": npu.splits_inner_dimension(),
            "weights in the input's dtype": weights[0].dtype == x.dtype,
            "fp32 weights in one block of memory": is_stack or x.dtype != torch.float32,
            "matrices narrower than 65536": max(weights[0].shape) < 65536,
            "at most 1024 weights in one block of memory, or 128 apart": len(weights)
            <= (_LONGEST_STACK if is_stack else _LONGEST_LIST),
        }

    return takes_npu_kernel("npu_grouped_matmul", x, limits)


def _kernel(x: Tensor, weights: Sequence[Tensor], groups: Groups, group_type: int) -> Tensor:
    return torch.ops.npu.npu_grouped_matmul(
        [x], weights, group_list=groups.ends, split_item=_ONE_RESULT, group_type=group_type
    )[0]


def _multiply(
    x: Tensor, weights: Tensor | Sequence[Tensor], groups: Groups, on_npu: bool, transpose: bool
) -> Tensor:
    def oriented(weight: Tensor) -> Tensor:
        return weight.mT if transpose else weight

    if on_npu:
        operands = [weights] if isinstance(weights, Tensor) else weights
        return _kernel(x, [oriented(operand) for operand in operands], groups, _SPLIT_ROWS)
    result = x.new_empty(len(x), oriented(weights[0]).shape[1])
    if len(x):
        parts = zip(x.split(groups.sizes), weights, result.split(groups.sizes), strict=True)
        for rows, weight, out in parts:
            if len(rows):
                torch.mm(rows, oriented(weight), out=out)
    return result


def _outer_products(a: Tensor, b: Tensor, groups: Groups, on_npu: bool) -> Tensor:
    """Return a.T @ b over each group's rows, as [groups, a's width, b's width]."""
    if on_npu:
        return _kernel(a.t(), [b], groups, _SPLIT_INNER)  # which is zero for an empty group
    shape = len(groups.counts), a.shape[1], b.shape[1]
    if not len(a):
        return a.new_zeros(shape)
    products = a.new_empty(shape)
    for left, right, out in zip(
        a.split(groups.sizes), b.split(groups.sizes), products, strict=True
    ):
        if len(left):
            torch.mm(left.t(), right, out=out)
        else:
            out.zero_()
    return products


def _accumulate(
    grad: Tensor, x: Tensor, groups: Groups, on_npu: bool, main_grads: list[Tensor]
) -> None:
    """Add the weights' gradients to `main_grads`."""
    if not on_npu and x.dtype == main_grads[0].dtype:
        parts = zip(grad.split(groups.sizes), x.split(groups.sizes), main_grads, strict=True)
        for grads, inputs, main_grad in parts:
            if len(inputs):
                main_grad.addmm_(grads.t(), inputs)
        return
    stack = as_stack(main_grads)
    may_fuse = on_npu and x.element_size() == 2 and takes_16_bit_gemms(main_grads[0])
    if stack is not None and may_fuse and _ADDING_GEMM.passes(x.device):
        _add_outer_products(stack, grad, x, groups)
    elif stack is not None:
        stack.add_(_outer_products(grad, x, groups, on_npu))
    else:
        products = _outer_products(grad, x, groups, on_npu)
        for main_grad, product in zip(main_grads, products, strict=True):
            main_grad.add_(product)


def _add_outer_products(total: Tensor, a: Tensor, b: Tensor, groups: Groups) -> Tensor:
    return torch.ops.npu.npu_grouped_matmul_add_(total, a, b, groups.ends)


def _check_adding_gemm(draw: Draw) -> Iterator[tuple[Tensor, Tensor]]:
    sizes = [40, 0, 1, 87]
    a, b = draw(sum(sizes), 96), draw(sum(sizes), 64)
    groups = Groups(torch.tensor(sizes, device=a.device), sizes)
    start = torch.full((len(sizes), 96, 64), 4097.0, device=a.device)  # which 16 bits would round
    added = _add_outer_products(start.clone(), a, b, groups) - start
    yield added, _outer_products(a, b, groups, on_npu=False)


_ADDING_GEMM = Trial(
    "npu_grouped_matmul_add_",
    "adding the experts' weight gradients in the GEMM",
    "a GEMM and then an add",
    _check_adding_gemm,
)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, groups: Groups, accumulate: bool, fused: bool, *weights: Tensor
    ) -> Tensor:
        operands = _stacked_if_possible(weights)
        ctx.groups, ctx.on_npu = groups, fused and _takes_kernel(x, operands)
        # Saved-tensor hooks may hand back other objects, which lack `main_grad`.
        ctx.accumulating = weights if accumulate else None
        ctx.may_omit_grads = accumulate and all(main_grad_of(w) is not None for w in weights)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[4:]) else None, *weights)
        return _multiply(x, operands, groups, ctx.on_npu, transpose=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        groups, on_npu = ctx.groups, ctx.on_npu
        grad, grad_x = grad.contiguous(), None
        if ctx.needs_input_grad[0]:
            operands = _stacked_if_possible(weights)
            grad_x = _multiply(grad, operands, groups, on_npu, transpose=False)
        grads: Sequence[Tensor | None] = [None] * len(weights)
        if (
            x is not None
            and ctx.accumulating
            and all(hasattr(w, "grad_added_to_main_grad") for w in ctx.accumulating)
        ):
            main_grads = [weight.main_grad for weight in ctx.accumulating]
            add = functools.partial(_accumulate, grad, x, groups, on_npu, main_grads)
            now_or_later(main_grads[0], add)
            if not ctx.may_omit_grads:  # Megatron's own DDP needs some gradient for its hook to run
                grads = [torch.empty_like(weight) for weight in weights]
            for weight in ctx.accumulating:
                weight.grad_added_to_main_grad = True
        elif x is not None:
            grads = _outer_products(grad, x, groups, on_npu).unbind()
        return grad_x, None, None, None, *grads


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: Tensor, groups: Groups, fused: bool) -> Tensor:
        ctx.groups, ctx.on_npu = groups, fused and _takes_kernel(x, stack)
        ctx.save_for_backward(x, stack)
        return _multiply(x, stack, groups, ctx.on_npu, transpose=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, stack = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = _multiply(grad, stack, ctx.groups, ctx.on_npu, transpose=True)
        return grad_x, _outer_products(x, grad, ctx.groups, ctx.on_npu), None, None

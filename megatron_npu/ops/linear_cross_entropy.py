"""The output layer and the cross entropy as one operator, which never holds all the logits.

It walks the vocabulary and not the tokens, so each row of the weight's gradient is written once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops import usage
from megatron_npu.ops.dispatch import accumulation_type
from megatron_npu.ops.main_grad import add_product_, main_grad_of

# Logits up to this many are kept for backward. More are computed in chunks, and again in backward.
CHUNK = 2**25
_NEVER = -1e30  # finite, since a chunk may hold nothing else


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    group: dist.ProcessGroup | None = None,
    valid: int | None = None,
    *,
    logits_per_chunk: int | None = None,
) -> Tensor:
    """Return the loss of each of `targets` [...] under the logits x [..., h] @ weight.T.

    The ranks of `group` hold equal shares of the vocabulary, in order. Each gets its share's part
    of the gradient of `x`. As in Megatron, a target outside the vocabulary counts as the likeliest
    token in the loss, and as no token in the gradient. Tokens from `valid` on have no probability.
    `logits_per_chunk` defaults to `CHUNK`.
    """
    usage.ran("cross_entropy", usage.PYTORCH_FORM)
    if group is not None and group.size() == 1:
        group = None
    first = 0 if group is None else group.rank() * len(weight)
    rows = targets.reshape(-1, 1)
    own = _Share(rows - first if first else rows, len(weight) if valid is None else valid - first)
    x = x.flatten(0, -2)
    chunks = _chunks(x, weight, logits_per_chunk or CHUNK)
    return _LinearCrossEntropy.apply(x, weight, own, group, chunks).view(targets.shape)


class _Share(NamedTuple):
    """The targets and the number of valid tokens, counted from this rank's first token."""

    targets: Tensor
    valid: int


def _chunks(x: Tensor, weight: Tensor, logits_per_chunk: int) -> list[slice]:
    # Not too narrow, since each chunk makes a pass over the gradient of x.
    width = max(logits_per_chunk // max(len(x), 1) // 128 * 128, 2 * x.shape[1])
    return [slice(start, start + width) for start in range(0, len(weight), width)]


class _Chunk(NamedTuple):
    """Some columns of the logits. All but `scores` are [tokens, 1]."""

    scores: Tensor  # the logits, and then their exponentials
    columns: Tensor  # of the targets
    is_here: Tensor  # whether a target really is in that column


def _project(x: Tensor, weight: Tensor, own: _Share, chunk: slice) -> _Chunk:
    logits = (x @ weight[chunk].t()).to(accumulation_type(x))
    if own.valid < chunk.start + logits.shape[1]:
        logits[:, max(own.valid - chunk.start, 0) :] = _NEVER
    wanted = own.targets - chunk.start if chunk.start else own.targets
    columns = wanted.clamp(0, logits.shape[1] - 1)
    return _Chunk(logits, columns, columns == wanted)


def _statistics(chunk: _Chunk) -> tuple[Tensor, Tensor, Tensor]:
    """Return the largest logit and, less that, the target's logit and the sum of exponentials."""
    peak = chunk.scores.amax(1, keepdim=True)
    target = chunk.scores.sub_(peak).gather(1, chunk.columns).mul_(chunk.is_here)
    return peak, target, chunk.scores.exp_().sum(1, keepdim=True)


def _merge(
    parts: Sequence[tuple[Tensor, ...]], group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Combine each chunk's (*statistics, is_here) into the statistics of the whole vocabulary."""
    peaks, targets, totals, are_here = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    peak = peaks.amax(1, keepdim=True)
    if group is not None:
        dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    below = peaks - peak
    sums = torch.stack([(targets + below) * are_here, totals * below.exp()]).sum(2, keepdim=True)
    if group is not None:
        dist.all_reduce(sums, group=group)
    return peak, sums[0], sums[1]


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        own: _Share,
        group: dist.ProcessGroup | None,
        chunks: list[slice],
    ) -> Tensor:
        ctx.chunks, ctx.kept = chunks, None
        parts = []
        for columns in chunks:
            chunk = _project(x, weight, own, columns)
            parts.append((*_statistics(chunk), chunk.is_here))
            if len(chunks) == 1:
                ctx.kept = chunk, parts[0][0]
            del chunk
        is_whole = len(chunks) == 1 and group is None
        peak, target, total = parts[0][:3] if is_whole else _merge(parts, group)
        ctx.save_for_backward(x, weight, own.targets, peak, total)
        ctx.main_grad, ctx.is_whole, ctx.valid = main_grad_of(weight), is_whole, own.valid
        return total.log().sub_(target)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, targets, peak, total = ctx.saved_tensors
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        grad_x, grad_weight = None, None
        if needs_weight and ctx.main_grad is None:
            grad_weight = torch.empty_like(weight)
        scale = grad / total
        for columns in ctx.chunks:
            if ctx.kept:
                chunk, own_peak = ctx.kept
                ctx.kept = None  # it is about to be overwritten
                scale = scale if ctx.is_whole else scale * (own_peak - peak).exp()
            else:
                chunk = _project(x, weight, _Share(targets, ctx.valid), columns)
                chunk.scores.sub_(peak).exp_()
            # softmax - one_hot(target), times the loss's gradient
            hits = (grad * chunk.is_here).neg_()
            grad_logits = chunk.scores.mul_(scale).scatter_add_(1, chunk.columns, hits).to(x.dtype)
            del chunk
            if needs_x:
                part = grad_logits @ weight[columns]
                grad_x = part if grad_x is None else grad_x.to(total.dtype).add_(part)
            if grad_weight is not None:
                torch.mm(grad_logits.t(), x, out=grad_weight[columns])
            elif needs_weight:
                add_product_(ctx.main_grad[columns], grad_logits.t(), x)
            del grad_logits
        return grad_x, grad_weight, None, None, None

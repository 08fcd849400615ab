"""The output layer and the cross entropy as one operator, which never holds all the logits.

It walks the vocabulary and not the tokens, so each row of the weight's gradient is written once.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops import loss_kernels
from megatron_npu.ops.dispatch import accumulation_type
from megatron_npu.ops.main_grad import add_product_, main_grad_of

# Logits up to this many are kept for backward. More are computed in chunks, and again in backward.
CHUNK = 2**25
_KERNELS_GRADIENT = 2**26  # the elements of the weight's gradient that one kernel may return
_NEVER = -1e30  # finite, since a chunk may hold nothing else


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    group: dist.ProcessGroup | None = None,
    valid: int | None = None,
    *,
    cap: float | None = None,
    logits_per_chunk: int | None = None,
    use_kernels: bool = True,
) -> Tensor:
    """Return the loss of each of `targets` [...] under the logits x [..., h] @ weight.T.

    The ranks of `group` hold equal shares of the vocabulary, in order. Each gets its share's part
    of the gradient of `x`. As in Megatron, a target outside the vocabulary counts as the likeliest
    token in the loss, and as no token in the gradient. Tokens from `valid` on have no probability.
    With `cap`, a logit x becomes cap * tanh(x / cap). `logits_per_chunk` defaults to `CHUNK`.
    Without `use_kernels` it runs in its PyTorch form.
    """
    if group is not None and group.size() == 1:
        group = None
    first = 0 if group is None else group.rank() * len(weight)
    rows = targets.reshape(-1, 1)
    own_valid = len(weight) if valid is None else valid - first
    own = _Share(rows - first if first else rows, own_valid, cap)
    x = x.flatten(0, -2)
    plan = _plan(x, weight, own, logits_per_chunk or CHUNK, use_kernels)
    return _LinearCrossEntropy.apply(x, weight, own, group, plan).view(targets.shape)


class _Share(NamedTuple):
    """The targets and the number of valid tokens, counted from this rank's first token."""

    targets: Tensor
    valid: int
    cap: float | None = None


class _Plan(NamedTuple):
    """The chunks of the weight's rows, and which passes run on torch_npu's kernels."""

    chunks: list[slice]
    keeps_logits: bool
    fuses_forward: bool = False
    fuses_backward: bool = False


def _plan(
    x: Tensor, weight: Tensor, own: _Share, logits_per_chunk: int, use_kernels: bool
) -> _Plan:
    # Not too narrow, since each chunk makes a pass over the gradient of x.
    width = max(logits_per_chunk // max(len(x), 1) // 128 * 128, 2 * x.shape[1])
    chunks = [slice(start, start + width) for start in range(0, len(weight), width)]
    is_small, rows = len(chunks) == 1, min(own.valid, len(weight))
    if not (use_kernels and loss_kernels.has_forward(x, weight, rows, bool(own.cap))):
        return _Plan(chunks, keeps_logits=is_small and not own.cap)
    # The backward kernel always computes the weight's gradient, which is a GEMM too many for LoRA.
    is_frozen = torch.is_grad_enabled() and not weight.requires_grad
    if is_frozen or not loss_kernels.has_backward(x.device):
        return _Plan(chunks, keeps_logits=is_small, fuses_forward=not is_small)
    keeps_logits = is_small and len(x) <= loss_kernels.MOST_KEPT_TOKENS
    most_rows = max(_KERNELS_GRADIENT // x.shape[1], 256)
    count = math.ceil(rows / (loss_kernels.MOST_KEPT_ROWS if keeps_logits else most_rows))
    edges = [rows * index // count for index in range(count + 1)]  # of the valid tokens only
    chunks = list(itertools.starmap(slice, itertools.pairwise(edges)))
    return _Plan(chunks, keeps_logits, fuses_forward=True, fuses_backward=True)


class _Chunk(NamedTuple):
    """Some columns of the logits. All but `scores` are [tokens, 1]."""

    scores: Tensor  # the logits, and then their exponentials
    columns: Tensor  # of the targets
    is_here: Tensor  # whether a target really is in that column


def _project(x: Tensor, weight: Tensor, own: _Share, chunk: slice) -> _Chunk:
    logits = (x @ weight[chunk].t()).to(accumulation_type(x))
    if own.cap:
        logits.div_(own.cap).tanh_().mul_(own.cap)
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
        plan: _Plan,
    ) -> Tensor:
        is_whole = group is None and len(plan.chunks) == 1
        if plan.fuses_forward:
            x = x.contiguous()
            parts, ctx.kept = _forward_on_kernels(x, weight, own, plan, is_whole)
        else:
            parts, ctx.kept = _forward_in_pytorch(x, weight, own, plan)
        peak, target, total = parts[0][:3] if is_whole else _merge(parts, group)
        ctx.save_for_backward(x, weight, own.targets, peak, total)
        ctx.plan, ctx.main_grad = plan, main_grad_of(weight)
        ctx.is_whole, ctx.valid, ctx.cap = is_whole, own.valid, own.cap
        return total.log().sub_(target)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = x, weight, *_ = ctx.saved_tensors
        grad_x, grad_weight = None, None
        if ctx.needs_input_grad[1] and ctx.main_grad is None:
            is_covered = ctx.plan.chunks[-1].stop >= len(weight)
            grad_weight = torch.empty_like(weight) if is_covered else torch.zeros_like(weight)
        form = _backward_on_kernels if ctx.plan.fuses_backward else _backward_in_pytorch
        for part in form(ctx, grad, saved, grad_weight):
            grad_x = part if grad_x is None else grad_x.to(accumulation_type(x)).add_(part)
        return grad_x, grad_weight, None, None, None


def _forward_in_pytorch(
    x: Tensor, weight: Tensor, own: _Share, plan: _Plan
) -> tuple[list[tuple[Tensor, ...]], Any]:
    """Return each chunk's part for `_merge`, and what backward can use again."""
    parts: list[tuple[Tensor, ...]] = []
    for rows in plan.chunks:
        chunk = _project(x, weight, own, rows)
        parts.append((*_statistics(chunk), chunk.is_here))
        if plan.keeps_logits:
            return parts, (chunk, parts[0][0])
        del chunk
    return parts, None


def _backward_in_pytorch(
    ctx: Any, grad: Tensor, saved: Sequence[Tensor], grad_weight: Tensor | None
) -> Iterator[Tensor]:
    """Write the weight's gradient, and yield each chunk's share of the gradient of x."""
    x, weight, targets, peak, total = saved
    scale = grad / total
    for rows in ctx.plan.chunks:
        if ctx.kept:
            chunk, own_peak = ctx.kept
            ctx.kept = None  # it is about to be overwritten
            scale = scale if ctx.is_whole else scale * (own_peak - peak).exp()
        else:
            chunk = _project(x, weight, _Share(targets, ctx.valid, ctx.cap), rows)
            if ctx.cap:  # tanh's derivative. The clamp is for the padding, whose gradient is 0.
                slopes = (chunk.scores / ctx.cap).clamp_(min=-1).square_().neg_().add_(1)
            chunk.scores.sub_(peak).exp_()
        # softmax - one_hot(target), times the loss's gradient
        hits = (grad * chunk.is_here).neg_()
        grad_logits = chunk.scores.mul_(scale).scatter_add_(1, chunk.columns, hits)
        grad_logits = (grad_logits.mul_(slopes) if ctx.cap else grad_logits).to(x.dtype)
        del chunk
        if ctx.needs_input_grad[0]:
            yield grad_logits @ weight[rows]
        if grad_weight is not None:
            torch.mm(grad_logits.t(), x, out=grad_weight[rows])
        elif ctx.needs_input_grad[1]:
            add_product_(ctx.main_grad, grad_logits.t(), x, rows)
        del grad_logits


def _forward_on_kernels(
    x: Tensor, weight: Tensor, own: _Share, plan: _Plan, is_whole: bool
) -> tuple[list[tuple[Tensor, ...]], Any]:
    """The same from the kernels. If only forward has one, it takes all rows in one call."""
    spans = plan.chunks if plan.fuses_backward else [slice(0, min(own.valid, len(weight)))]
    targets = own.targets.flatten()
    chunks = [loss_kernels.project(x, weight, targets, s, plan.keeps_logits) for s in spans]
    parts = []
    for rows, chunk in zip(spans, chunks, strict=True):
        part = chunk.peak[:, None], chunk.target[:, None], chunk.total[:, None]
        is_here = () if is_whole else ((own.targets >= rows.start) & (own.targets < rows.stop),)
        parts.append((*part, *is_here))
    return parts, chunks if plan.fuses_backward else None


def _backward_on_kernels(
    ctx: Any, grad: Tensor, saved: Sequence[Tensor], grad_weight: Tensor | None
) -> Iterator[Tensor]:
    x, weight, _, peak, total = saved
    grad, peak, total = (each.flatten().contiguous() for each in (grad, peak, total))
    for index, rows in enumerate(ctx.plan.chunks):
        part, of_rows = loss_kernels.gradients(grad, x, weight[rows], ctx.kept[index], peak, total)
        ctx.kept[index] = ctx.kept[index]._replace(logits=None)
        if grad_weight is not None:
            grad_weight[rows] = of_rows
        elif ctx.needs_input_grad[1]:
            ctx.main_grad[rows].add_(of_rows)
        del of_rows
        if ctx.needs_input_grad[0]:
            yield part

"""torch_npu's kernels for the output layer with its loss, which never write fp32 logits out.

Each call takes some rows of the weight: a chunk of one rank's share of the vocabulary.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_npu.ops.dispatch import takes_npu_kernel
from megatron_npu.ops.trial import Draw, Trial

_LEAST_ROWS = 128
# For logits that are kept, CANN's tiling wants an fp32 row in half of a core's 192 KiB.
MOST_KEPT_ROWS, MOST_KEPT_TOKENS = 24_000, 65_280


class Projected(NamedTuple):
    """What the forward kernel gives for a chunk. The first three are fp32, one for each token."""

    peak: Tensor  # the largest logit
    total: Tensor  # the sum of exp(logit - peak)
    target: Tensor  # the target's logit less the peak, or 0 if it is in another chunk
    is_elsewhere: Tensor  # a bit for each token
    columns: Tensor  # of the targets in the chunk
    logits: Tensor | None


def has_forward(x: Tensor, weight: Tensor, rows: int, is_capped: bool = False) -> bool:
    """Whether the forward kernel takes these operands, of whose weight `rows` rows count."""
    limits = {
        "fp16 or bf16": x.element_size() == 2 and x.dtype == weight.dtype,
        "a hidden size up to 65534": x.shape[1] <= 65534,
        "a share of 128 to 16777216 tokens of the vocabulary": _LEAST_ROWS <= rows <= 2**24,
        "logits without a soft cap": not is_capped,
    }
    fits = takes_npu_kernel("npu_fused_linear_online_max_sum", x, lambda: limits)
    return fits and _FORWARD.passes(x.device)


def has_backward(device: torch.device) -> bool:
    return _BACKWARD.passes(device)


def project(x: Tensor, weight: Tensor, targets: Tensor, rows: slice, keep: bool) -> Projected:
    """Return the softmax statistics of x @ weight[rows].T and, if `keep`, those logits."""
    return Projected(
        *torch.ops.npu.npu_fused_linear_online_max_sum(
            x, weight[rows], targets, rows.start, rows.stop, keep
        )
    )


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, chunk: Projected, peak: Tensor, total: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a chunk's share of the gradient of `x`, and the gradient of its rows, `weight`.

    `peak` and `total` are over the whole vocabulary. Logits that were not kept are computed again.
    """
    if chunk.logits is None:
        softmax = {"logits_max": peak, "sum_exp_logits": total}
    else:
        _, probabilities = torch.ops.npu.npu_fused_cross_entropy_loss_with_max_sum(
            peak, total, chunk.target, vocab_parallel_logits=chunk.logits
        )
        softmax = {"softmax": probabilities}
    return torch.ops.npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
        grad, x, weight, chunk.is_elsewhere, chunk.columns, **softmax
    )


_ROWS = slice(64, 64 + _LEAST_ROWS)


def _sample(draw: Draw) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return operands with targets on both edges of `_ROWS`, their logits and their one-hots."""
    x, weight = draw(60, 64), draw(256, 64) / 8
    edges = [_ROWS.start - 1, _ROWS.start, _ROWS.stop - 1, _ROWS.stop]
    targets = torch.tensor([*edges, *range(0, 224, 4)], device=x.device)
    one_hots = targets[:, None] == torch.arange(_ROWS.start, _ROWS.stop, device=x.device)
    return x, weight, targets, (x @ weight[_ROWS].t()).float(), one_hots.float()


def _check_forward(draw: Draw) -> Iterator[tuple[Tensor, Tensor]]:
    x, weight, targets, logits, one_hots = _sample(draw)
    chunk, peak = project(x, weight, targets, _ROWS, keep=False), logits.amax(1, keepdim=True)
    yield chunk.peak, peak[:, 0]
    yield chunk.total, (logits - peak).exp().sum(1)
    yield chunk.target, ((logits - peak) * one_hots).sum(1)


def _check_backward(draw: Draw) -> Iterator[tuple[Tensor, Tensor]]:
    x, weight, targets, logits, one_hots = _sample(draw)
    grad = draw(len(x)).float()
    for keep in (False, True):
        chunk = project(x, weight, targets, _ROWS, keep)
        peak, total = chunk.peak + 1, chunk.total  # as if other chunks had had larger logits
        d_logits = ((logits - peak[:, None]).exp() / total[:, None] - one_hots) * grad[:, None]
        expected = d_logits.to(x.dtype) @ weight[_ROWS], d_logits.to(x.dtype).t() @ x
        yield from zip(gradients(grad, x, weight[_ROWS], chunk, peak, total), expected, strict=True)


_FORWARD = Trial(
    "npu_fused_linear_online_max_sum", "the fused loss", "the PyTorch form", _check_forward
)
_BACKWARD = Trial(
    "npu_fused_linear_cross_entropy_loss_with_max_sum_backward",
    "the fused loss's backward kernel",
    "the PyTorch form for the backward pass",
    _check_backward,
)

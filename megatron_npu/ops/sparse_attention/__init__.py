"""DeepSeek's sparse attention (DSA), in which an indexer chooses the keys of each query.

It is MLA in the absorbed form: the query is [queries, heads, width], and all heads share one key
[keys, width], whose first channels are also the value.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.sparse_attention import blockwise, npu
from megatron_npu.ops.sparse_attention.npu import MOST_QUERIES, MOST_SEQUENCES
from megatron_npu.ops.sparse_attention.spec import Indexer, Spec

__all__ = ["MOST_QUERIES", "MOST_SEQUENCES", "Indexer", "Spec", "attention", "select"]


def select(indexer: Indexer, spec: Spec) -> Tensor:
    """Return [queries, topk]: each query's best keys within its sequence, filled up with -1."""
    form = npu if npu.can_select(indexer, spec) else blockwise
    return form.select(indexer, spec)


def attention(
    query: Tensor, key: Tensor, indices: Tensor, spec: Spec, student: Indexer | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the output [queries, heads, value_width], and the loss of a `student`.

    That is the sum over the queries of the KL divergence from attention's mean over the heads to
    the softmax of the indexer's scores. Its gradient reaches the indexer alone.
    """
    attended = npu.attention(query, key, indices, spec) if npu.can_attend(query, spec) else None
    output = attended.output if attended else blockwise.attention(query, key, indices, spec)
    if student is None:
        return output, None
    with torch.no_grad():
        if attended and npu.can_compute_loss(query, student, spec):
            loss, grads = npu.indexer_loss(attended, student, indices, spec)
        else:
            loss, grads = blockwise.indexer_loss(
                query.detach(), key.detach(), student, indices, spec
            )
    return output, _WithGradients.apply(loss, grads, *student)


class _WithGradients(torch.autograd.Function):
    """Ties a loss to the tensors for which its gradients are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: Indexer, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(grad * scale for grad in ctx.saved_tensors)

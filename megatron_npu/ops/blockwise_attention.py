"""Attention in plain operators, a block of queries at a time, recomputed in backward."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_npu.ops.dispatch import accumulation_type
from megatron_npu.ops.masks import causal_mask

BLOCK = 256


def blockwise_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    mask: Tensor | None,
    dropout: float,
) -> Tensor:
    """q is [b, heads, sq, d]; k and v are [b, groups, sk, d or dv]."""
    queries, keys = q.shape[2], k.shape[2]
    if queries <= BLOCK:
        return _attend(q, k, v, scale, causal, mask, dropout)
    blocks, end = [], 0
    for block in q.split(BLOCK, dim=2):
        start, end = end, end + block.shape[2]
        seen = keys - (queries - end) if causal else keys
        rows = None if mask is None else mask.expand(-1, -1, queries, keys)[:, :, start:end, :seen]
        inputs = (block, k[:, :, :seen], v[:, :, :seen], scale, causal, rows, dropout)
        blocks.append(checkpoint(_attend, *inputs, use_reentrant=False))
    return torch.cat(blocks, dim=2)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    mask: Tensor | None,
    dropout: float,
) -> Tensor:
    batch, heads, queries, width = q.shape
    groups, keys, wide = k.shape[1], k.shape[2], accumulation_type(q)
    # The heads of a group become more rows, so that its keys and values are not repeated.
    rows = heads // groups * queries
    stacked = (q.to(wide) * scale).reshape(batch, groups, rows, width)
    scores = (stacked @ k.to(wide).mT).view(batch, heads, queries, keys)
    lowest = torch.finfo(wide).min
    if causal:
        scores = scores.masked_fill(causal_mask(queries, keys, q.device), lowest)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        weights = scores.masked_fill(mask, lowest).softmax(-1).masked_fill(mask, 0)
    weights = F.dropout(weights, dropout).to(v.dtype)
    return (weights.view(batch, groups, rows, keys) @ v).view(batch, heads, queries, v.shape[3])

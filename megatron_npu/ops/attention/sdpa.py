"""Attention on PyTorch's own fused kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.ops.attention.spec import CAUSAL, FULL, Spec


def applies(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> bool:
    """Return whether PyTorch has a fused kernel for this input on its device.

    For other inputs it would need a full mask, repeat the keys, or keep every score for backward.
    """
    is_square = len(query) == len(key) and spec.query_lengths == spec.key_lengths
    # Its causal mask is aligned at the top left, and takes no other beside it.
    fits = spec.window == FULL or (spec.window == CAUSAL and is_square and spec.mask is None)
    if not (spec.fused and fits) or spec.slopes or spec.softcap or 0 in spec.key_lengths:
        return False
    width = query.shape[3]
    same_width, grouped = width == value.shape[3], query.shape[2] != key.shape[2]
    if query.device.type == "cuda":
        has_flash = query.element_size() == 2 and spec.mask is None and same_width and width <= 256
        return has_flash or not grouped
    return query.device.type == "cpu" and same_width and spec.dropout == 0


def attention(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
    """Return attention's output, with one call for each sequence of a packed input."""
    if not spec.query_lengths:
        return _one_sequence(query, key, value, spec)
    sequences = zip(
        query.split(spec.query_lengths),
        key.split(spec.key_lengths),
        value.split(spec.key_lengths),
        strict=True,
    )
    return torch.cat([_one_sequence(q, k, v, spec) for q, k, v in sequences])


def _one_sequence(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
    q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
    if q.device.type == "cpu" and torch.__version__ < "2.9":  # whose kernel has no grouped queries
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    context = F.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=None if spec.mask is None else ~spec.mask,
        dropout_p=spec.dropout,
        is_causal=spec.window == CAUSAL,
        scale=spec.scale,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    return context.permute(2, 0, 1, 3)

"""Scaled dot-product attention in Megatron's layout, with memory linear in the length."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.ops.blockwise_attention import blockwise_attention
from megatron_npu.ops.dispatch import takes_npu_kernel
from megatron_npu.ops.masks import shared_causal_mask, with_causal

# The kernel's causal modes take a triangle of this size, whatever the length.
_COMPRESSED_MASK_SIZE = 2048
_SPARSE_CAUSAL_TOP_LEFT, _SPARSE_CAUSAL_BOTTOM_RIGHT = 2, 3
_ALLOW_HIDDEN_ROWS = 2


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool = False,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from query [sq, b, heads, d] to key and value [sk, b, groups, d or dv].

    Returns [sq, b, heads * dv]. `causal` is aligned at the bottom right. `mask` is boolean, has
    four dimensions, broadcasts to [b, heads, sq, sk] and hides where it is True. A query that
    sees no key gives zeros. Dropout draws from the device's default generator.
    """
    queries, keys = len(query), len(key)
    causal = causal and queries > 1
    if causal and (mask is not None or queries > keys):
        causal, mask = False, with_causal(mask, queries, keys, query.device)
    if takes_npu_kernel(
        "npu_fusion_attention", query, lambda: _npu_limits(query, key, value, dropout)
    ):
        return _npu_attention(query, key, value, scale, causal, mask, dropout)

    q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
    if _torch_has_kernel(q, k, v, causal, mask, dropout):
        context = F.scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=None if mask is None else ~mask,
            dropout_p=dropout,
            is_causal=causal,
            scale=scale,
            enable_gqa=q.shape[1] != k.shape[1],
        )
    else:
        context = blockwise_attention(q, k, v, scale, causal, mask, dropout)
    return context.permute(2, 0, 1, 3).flatten(2)


def _npu_limits(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> dict[str, bool]:
    return {
        "one dtype for query, key and value": query.dtype == key.dtype == value.dtype,
        "a head size up to 768": query.shape[3] <= 768,
        "value heads no wider than key heads": value.shape[3] <= key.shape[3],
        "at most 256 heads": query.shape[2] <= 256,
        "1 to 1000000 positions": len(key) > 0 and max(len(query), len(key)) <= 1_000_000,
        "a batch up to 2000000": query.shape[1] <= 2_000_000,
        "dropout below 1": dropout < 1,
    }


def _npu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    causal: bool,
    mask: Tensor | None,
    dropout: float,
) -> Tensor:
    queries, batch, heads, width = query.shape
    keys, value_width = len(key), value.shape[3]
    masking: dict[str, object] = {}
    if causal:
        masking["atten_mask"] = shared_causal_mask(_COMPRESSED_MASK_SIZE, query.device)
        square = queries == keys
        masking["sparse_mode"] = _SPARSE_CAUSAL_TOP_LEFT if square else _SPARSE_CAUSAL_BOTTOM_RIGHT
    elif mask is not None:
        # The kernel broadcasts over heads, or over batch and heads, and in no other way.
        rows = batch if mask.shape[1] > 1 else mask.shape[0]
        masking["atten_mask"] = mask.expand(rows, -1, queries, keys).contiguous()
        masking["inner_precise"] = _ALLOW_HIDDEN_ROWS
    if value_width < width:  # Ascend's documentation demands keys and values of one shape
        value = F.pad(value, (0, width - value_width))
    context = torch.ops.npu.npu_fusion_attention(
        *(x.flatten(2).contiguous() for x in (query, key, value)),
        heads,
        "SBH",
        scale=scale,
        keep_prob=1 - dropout,
        **masking,
    )[0]
    if value_width < width:
        context = context.unflatten(2, (heads, width))[..., :value_width].flatten(2)
    return context


def _torch_has_kernel(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, dropout: float
) -> bool:
    """Elsewhere PyTorch repeats the keys and values, and keeps every score for backward."""
    if causal and q.shape[2] != k.shape[2]:  # its causal mask is aligned at the top left
        return False
    same_width, grouped = q.shape[3] == v.shape[3], q.shape[1] != k.shape[1]
    if q.device.type == "cuda":
        has_flash = q.element_size() == 2 and mask is None and same_width and q.shape[3] <= 256
        return has_flash or not grouped
    return q.device.type == "cpu" and same_width and dropout == 0

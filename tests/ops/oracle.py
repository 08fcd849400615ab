"""Attention with every score spelt out, for use in fp64."""

import torch

KERNELS = ("npu_fusion_attention", "npu_fusion_attention_grad")
SECOND_VERSION = ("npu_fusion_attention_v2", "npu_fusion_attention_grad_v2")
SCALE = 0.3


def ahead(queries, keys):
    return torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]


def outside(queries, keys, window):
    left, right = (10**9 if reach in (None, -1) else reach for reach in window)
    return (ahead(queries, keys) < -left) | (ahead(queries, keys) > right)


def packed_mask(window, query_lengths, key_lengths):
    pairs = zip(query_lengths, key_lengths, strict=True)
    return torch.block_diag(*((~outside(q, k, window)).int() for q, k in pairs)) == 0


def formula(query, key, value, causal=False, mask=None, slopes=(), scale=SCALE, sinks=None):
    queries, keys, repeats = len(query), len(key), query.shape[2] // key.shape[2]
    key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
    scores = torch.einsum("ibnd,jbnd->bnij", query, key) * scale
    if len(slopes):
        scores = scores + torch.tensor(slopes).double()[:, None, None] * ahead(queries, keys)
    hidden = outside(queries, keys, (None, 0 if causal else None))
    hidden = hidden if mask is None else hidden | mask.bool()
    scores = scores.masked_fill(hidden, -1e30)
    if sinks is not None:  # one more key, which has no value
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    weights = scores.softmax(-1)[..., :keys] * ~hidden
    return torch.einsum("bnij,jbnd->ibnd", weights, value).flatten(2)


def operands(
    queries=12, keys=12, batch=2, heads=4, groups=2, width=16, value_width=16, dtype=torch.float32
):
    shapes = (
        (queries, batch, heads, width),
        (keys, batch, groups, width),
        (keys, batch, groups, value_width),
    )
    return [torch.randn(shape).to(dtype) for shape in shapes]


def padding_of(lengths, padded):
    return torch.cat([torch.arange(p) >= n for n, p in zip(lengths, padded, strict=True)])


def packed_formula(query, key, value, window, lengths, padded=None, slopes=()):
    """Padding is hidden as a key, and gives zeros as a query."""
    padding = padding_of(lengths, padded or lengths)
    hidden = packed_mask(window, *[padded or lengths] * 2) | padding | padding[:, None]
    return formula(query, key, value, mask=hidden, slopes=slopes)

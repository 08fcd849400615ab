"""Scaled dot-product attention in Megatron's layout, with memory linear in the length.

The query is [sq, b, heads, d]; key and value are [sk, b, groups, d or dv]. A query that sees no
key gives zeros.
"""

from dataclasses import replace

import torch
from torch import Tensor

from megatron_npu.ops.attention import blockwise, decoding, npu, sdpa, with_statistics
from megatron_npu.ops.attention.spec import CAUSAL, FULL, Attended, Spec

__all__ = ["CAUSAL", "FULL", "Attended", "Spec", "attention", "backward", "forward"]


def attention(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
    """Return attention's output [sq, b, heads, dv], in the fastest form that takes this input."""
    if not spec.query_lengths:
        key, value, spec = _within_reach(len(query), key, value, spec)
    if len(spec.query_lengths) > npu.MOST_SEQUENCES:
        return _in_two_calls(query, key, value, spec)
    if spec.sinks is not None or spec.watch is not None:
        form = npu if npu.applies(query, key, value, spec) else blockwise
        if form is npu and spec.watch is None and npu.takes_sinks(query.device):
            return npu.attention(query, key, value, spec)
        return with_statistics.attention(form, query, key, value, spec)
    if decoding.applies(query, key, value, spec):
        return decoding.attention(query, key, value, spec)
    if npu.applies(query, key, value, spec):
        return npu.attention(query, key, value, spec)
    if sdpa.applies(query, key, value, spec):
        return sdpa.attention(query, key, value, spec)
    return with_statistics.attention(blockwise, query, key, value, spec)


def forward(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Attended:
    """Run attention outside autograd, for callers that put it together from parts. No sinks."""
    form = npu if npu.applies(query, key, value, spec) else blockwise
    return with_statistics.forward(form, query, key, value, spec)


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, spec: Spec, attended: Attended
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, the key and the value, after `forward`.

    If `attended` is over more keys than these, the gradients are these keys' share.
    """
    form = npu if npu.applies(query, key, value, spec) else blockwise
    return form.backward(grad, query, key, value, spec, attended)


def _in_two_calls(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
    """Halve packed input that has more sequences than the kernel takes."""
    half = len(spec.query_lengths) // 2
    rows, columns = sum(spec.query_lengths[:half]), sum(spec.key_lengths[:half])
    operands = zip(
        query.tensor_split([rows]), *(x.tensor_split([columns]) for x in (key, value)), strict=True
    )
    specs = (
        spec.packed(spec.query_lengths[at], spec.key_lengths[at])
        for at in (slice(half), slice(half, None))
    )
    return torch.cat(
        [attention(q, k, v, part) for (q, k, v), part in zip(operands, specs, strict=True)]
    )


def _within_reach(
    queries: int, key: Tensor, value: Tensor, spec: Spec
) -> tuple[Tensor, Tensor, Spec]:
    """Drop the cached keys that the window has left behind."""
    left, _ = spec.window
    if left is not None and (first := len(key) - queries - left) > 0:
        if spec.mask is not None and spec.mask.shape[3] > 1:
            spec = replace(spec, mask=spec.mask[..., first:])
        key, value = key[first:], value[first:]
    return key, value, replace(spec, window=FULL) if queries == 1 else spec

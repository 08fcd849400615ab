"""Attention on `npu_fusion_attention`, Ascend's FlashAttention, and on its second version.

What only a newer torch_npu or CANN takes is tried once, against the way that every release has.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from megatron_npu.ops.attention import blockwise, npu_calls
from megatron_npu.ops.attention.npu_calls import COMPRESSED_BIAS_ROWS, Features, has_blind_queries
from megatron_npu.ops.attention.sinks import gradient_of_sinks, with_sinks
from megatron_npu.ops.attention.spec import CAUSAL, Attended, Spec
from megatron_npu.ops.dispatch import takes_npu_kernel
from megatron_npu.ops.trial import Draw, Trial

MOST_SEQUENCES = 2048


def applies(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> bool:
    """Return whether the input is on an NPU and within the limits of the kernel."""
    return spec.fused and takes_npu_kernel(
        "npu_fusion_attention", query, lambda: _limits(query, key, value, spec)
    )


def takes_sinks(device: torch.device) -> bool:
    """Return whether `attention` may be given a spec with sinks."""
    return _SINKS.passes(device)


def _limits(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> dict[str, bool]:
    queries, keys = len(query), len(key)
    limits = {
        "one dtype for query, key and value": query.dtype == key.dtype == value.dtype,
        "a head size up to 768": query.shape[3] <= 768,
        "value heads no wider than key heads": value.shape[3] <= key.shape[3],
        "at most 256 heads": query.shape[2] <= 256,
        "1 to 1000000 positions": keys > 0 and max(queries, keys) <= 1_000_000,
        "a batch up to 2000000": query.shape[1] <= 2_000_000,
        "dropout below 1": spec.dropout < 1,
        "scores without a soft cap": not spec.softcap,
    }
    if spec.query_lengths:
        limits["at most 2048 packed sequences"] = len(spec.query_lengths) <= MOST_SEQUENCES
        limits["a key for every packed query"] = not any(
            has_blind_queries(*lengths, spec)
            for lengths in zip(spec.query_lengths, spec.key_lengths, strict=True)
        )
    if spec.slopes and not _makes_its_bias(query, key, spec):
        limits["unpacked input for ALiBi"] = not spec.query_lengths
        limits["a full bias for ALiBi over more than 1024 queries, unless they are just causal"] = (
            queries <= COMPRESSED_BIAS_ROWS
            or (spec.window == CAUSAL and queries == keys and spec.mask is None)
        )
    return limits


def _makes_its_bias(query: Tensor, key: Tensor, spec: Spec) -> bool:
    """The kernel's own ALiBi takes the distance without its sign, from the top left."""
    is_square = len(query) == len(key) and spec.query_lengths == spec.key_lengths
    return is_square and spec.window[1] == 0 and _SLOPES.passes(query.device)


def _features(query: Tensor, key: Tensor, value: Tensor, spec: Spec, is_split: bool) -> Features:
    """`is_split` is for callers that read the statistics."""
    device = query.device
    return Features(
        narrow_values=value.shape[3] < key.shape[3] and _NARROW_VALUES.passes(device),
        statistics_by_token=is_split and bool(spec.query_lengths) and _BY_TOKEN.passes(device),
        slopes=bool(spec.slopes) and _makes_its_bias(query, key, spec),
    )


def attention(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
    """Return the kernel's output, which torch_npu's own derivative makes differentiable."""
    return npu_calls.attention(query, key, value, spec, _features(query, key, value, spec, False))


def forward(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Attended:
    """Return the output and the softmax statistics, in the layout that `Attended` gives them."""
    return npu_calls.forward(query, key, value, spec, _features(query, key, value, spec, True))


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, spec: Spec, attended: Attended
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, the key and the value, from the softmax statistics."""
    features = _features(query, key, value, spec, True)
    return npu_calls.backward(grad, query, key, value, spec, attended, features)


_DENSE = Spec(scale=0.125, window=CAUSAL)
_PACKED = _DENSE.packed((9, 23), (9, 23))


def _operands(draw: Draw, value_width: int = 64) -> tuple[Tensor, Tensor, Tensor]:
    return draw(32, 1, 4, 64), draw(32, 1, 2, 64), draw(32, 1, 2, value_width)


def _check_passes(
    features: Features, specs: list[Spec], value_width: int, draw: Draw
) -> Iterator[tuple[Tensor, Tensor]]:
    """Compare the output, the statistics and the gradients with those of plain operators."""
    operands, grad = _operands(draw, value_width), draw(32, 1, 4, value_width)
    for spec in specs:
        ours = npu_calls.forward(*operands, spec, features)
        plain = blockwise.forward(*operands, spec)
        yield ours.output, plain.output
        yield ours.maximum + ours.total.log(), plain.maximum + plain.total.log()
        grads = npu_calls.backward(grad, *operands, spec, ours, features)
        yield from zip(grads, blockwise.backward(grad, *operands, spec, plain), strict=True)


def _check_sinks(draw: Draw) -> Iterator[tuple[Tensor, Tensor]]:
    operands, grad, sinks = _operands(draw), draw(32, 1, 4, 64), draw(4).float() + 2
    for spec in (_DENSE, _PACKED):
        plain = with_sinks(blockwise.forward(*operands, spec), sinks)
        ours = npu_calls.forward(*operands, replace(spec, sinks=sinks), Features())
        yield ours.output, plain.output
        *grads, of_sinks = npu_calls.backward(
            grad, *operands, replace(spec, sinks=sinks), ours, Features()
        )
        yield from zip(grads, blockwise.backward(grad, *operands, spec, plain), strict=True)
        yield of_sinks, gradient_of_sinks(grad, plain, sinks)


_NARROW_VALUES = Trial(
    "npu_fusion_attention",
    "attention with values narrower than its keys",
    "padded values",
    functools.partial(_check_passes, Features(narrow_values=True), [_DENSE, _PACKED], 32),
)
_BY_TOKEN = Trial(
    "npu_fusion_attention",
    "returning packed softmax statistics by token",
    "a reordering",
    functools.partial(_check_passes, Features(statistics_by_token=True), [_PACKED], 64),
)
_SLOPES = Trial(
    "npu_fusion_attention_v2",
    "ALiBi inside the attention kernel",
    "a stored bias",
    functools.partial(
        _check_passes,
        Features(slopes=True),
        [replace(spec, slopes=(0.5, 0.25, 0.1, 0.01)) for spec in (_DENSE, _PACKED)],
        64,
    ),
)
_SINKS = Trial(
    "npu_fusion_attention_v2",
    "a sink inside the attention kernel",
    "the kernel's softmax statistics",
    _check_sinks,
)

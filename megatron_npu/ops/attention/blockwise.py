"""Attention in plain operators, a block of queries at a time, recomputed in backward.

It takes every input, and like FlashAttention it never holds all the scores.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.ops.attention.spec import FULL, Attended, Spec
from megatron_npu.ops.cache import constant
from megatron_npu.ops.dispatch import accumulation_type
from megatron_npu.ops.masks import distances, outside_window

BLOCK = 256


class _Block(NamedTuple):
    rows: slice
    columns: slice  # the keys that the window lets any of these queries see
    diagonal: int  # the column, among those, at the first query's own position


def forward(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Attended:
    """Return the output and the softmax statistics, outside autograd."""
    wide = accumulation_type(query)
    groups = key.shape[2]
    output = query.new_zeros(*query.shape[:3], value.shape[3])
    maximum = query.new_zeros(query.shape[:3], dtype=wide)
    total = torch.ones_like(maximum)
    random_state = _generators(query.device).get_rng_state() if spec.dropout else None
    k, v = (_stacked(x, groups, wide) for x in (key, value))
    for block in _blocks(spec, len(query), len(key)):
        scores = _scores(_stacked(query[block.rows], groups, wide), k, spec, block)
        # Both bounds matter only to a query that sees no key.
        largest = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(wide).min)
        weights = scores.sub_(largest).exp_()
        summed = weights.sum(-1, keepdim=True).clamp_(min=1)
        if spec.dropout:
            weights *= _kept(weights, spec.dropout)
        _write(output[block.rows], (weights @ v[:, :, block.columns]).div_(summed))
        _write(maximum[block.rows, ..., None], largest)
        _write(total[block.rows, ..., None], summed)
    return Attended(output, maximum, total, random_state)


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, spec: Spec, attended: Attended
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, the key and the value, from the softmax statistics."""
    wide = accumulation_type(query)
    groups = key.shape[2]
    k, v = (_stacked(x, groups, wide) for x in (key, value))
    d_query, d_k, d_v = (x.new_zeros(x.shape) for x in (query, k, v))
    per_query = query, grad, attended.output, attended.maximum[..., None], attended.total[..., None]
    with _replaying(attended.random_state, query.device):
        for block in _blocks(spec, len(query), len(key)):
            q, d_out, out, maximum, total = (
                _stacked(x[block.rows], groups, wide) for x in per_query
            )
            weights = _scores(q, k, spec, block).sub_(maximum).exp_()
            d_out = d_out / total  # so that the weights need no division
            d_weights, dropped = d_out @ v[:, :, block.columns].mT, weights
            if spec.dropout:
                kept = _kept(weights, spec.dropout)
                d_weights, dropped = d_weights.mul_(kept), kept.mul_(weights)
            d_scores = d_weights.sub_((d_out * out).sum(-1, keepdim=True)).mul_(weights)
            if spec.softcap:
                d_scores.mul_(_capped(q, k, spec, block).square_().neg_().add_(1))
            d_v[:, :, block.columns].add_(dropped.mT @ d_out)
            d_k[:, :, block.columns].add_(d_scores.mT @ q, alpha=spec.scale)
            _write(d_query[block.rows], (d_scores @ k[:, :, block.columns]).mul_(spec.scale))
    return d_query, d_k.permute(2, 0, 1, 3).to(key.dtype), d_v.permute(2, 0, 1, 3).to(value.dtype)


def _blocks(spec: Spec, queries: int, keys: int) -> Iterator[_Block]:
    """Yield the blocks of queries that see any key, sequence by sequence."""
    left, right = spec.window
    for rows, columns in spec.sequences(queries, keys):
        shift = columns.stop - rows.stop
        for start in rows[::BLOCK]:
            stop = min(start + BLOCK, rows.stop)
            first = columns.start if left is None else max(columns.start, start + shift - left)
            end = columns.stop if right is None else min(columns.stop, stop + shift + right)
            if first < end:
                yield _Block(slice(start, stop), slice(first, end), start + shift - first)


def _stacked(x: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    """[s, b, heads, d] as [b, groups, rows, d]: a group's heads are more rows for the same keys."""
    length, batch, heads, width = x.shape
    stacked = x.permute(1, 2, 0, 3).reshape(batch, groups, heads // groups * length, width)
    return stacked.to(dtype).contiguous()


def _write(destination: Tensor, stacked: Tensor) -> None:
    by_head = destination.permute(1, 2, 0, 3)
    by_head.copy_(stacked.view(by_head.shape))


def _scores(q: Tensor, k: Tensor, spec: Spec, block: _Block) -> Tensor:
    """Return a block's scaled scores, with ALiBi added and -inf where a key is hidden."""
    if spec.softcap:
        stacked = _capped(q, k, spec, block).mul_(spec.softcap)
    else:
        stacked = (q * spec.scale) @ k[:, :, block.columns].mT
    queries, keys = block.rows.stop - block.rows.start, stacked.shape[3]
    scores = stacked.view(len(q), -1, queries, keys)
    if spec.slopes or spec.window != FULL:
        ahead = distances(queries, keys, block.diagonal, q.device)
    if spec.slopes:
        scores.addcmul_(constant(spec.slopes, q.dtype, q.device)[:, None, None], ahead.to(q.dtype))
    if spec.window != FULL:
        scores.masked_fill_(outside_window(ahead, *spec.window), -torch.inf)
    if (mask := spec.mask) is not None:
        mask = mask[:, :, block.rows] if mask.shape[2] > 1 else mask
        scores.masked_fill_(mask[..., block.columns] if mask.shape[3] > 1 else mask, -torch.inf)
    return stacked


def _capped(q: Tensor, k: Tensor, spec: Spec, block: _Block) -> Tensor:
    """Return a block's scores under a soft cap, as shares of that cap."""
    assert spec.softcap
    return ((q * (spec.scale / spec.softcap)) @ k[:, :, block.columns].mT).tanh_()


def _kept(like: Tensor, dropout: float) -> Tensor:
    return F.dropout(torch.ones_like(like), dropout, inplace=True)


def _generators(device: torch.device) -> Any:
    return torch if device.type == "cpu" else torch.get_device_module(device)


@contextmanager
def _replaying(random_state: Tensor | None, device: torch.device) -> Iterator[None]:
    """Draw random numbers from `random_state` inside the block, to repeat forward's dropout."""
    if random_state is None:
        yield
        return
    generators = _generators(device)
    current = generators.get_rng_state()
    generators.set_rng_state(random_state)
    try:
        yield
    finally:
        generators.set_rng_state(current)

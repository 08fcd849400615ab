"""Ulysses: trade a share of the positions for a share of the heads, attend, and trade back."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu.ops.attention import Spec
from megatron_npu.ops.packing import Packing, rank_order, sequence_order


def ulysses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spec: Spec,
    packing: Packing,
    group: Any,
    attend: Callable[[Tensor, Tensor, Tensor, Spec], Tensor],
) -> Tensor:
    """`attend` gets all of the group's positions, in order."""
    ranks, heads = group.size(), query.shape[2] // group.size()
    if (copies := ranks // math.gcd(key.shape[2], ranks)) > 1:  # too few groups to go round
        key, value = (
            x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (key, value)
        )
    spec = replace(spec, slopes=spec.slopes[group.rank() * heads :][:heads])
    query, key, value = _Trade.apply(_for_heads, _for_positions, packing, group, query, key, value)
    output = attend(query, key, value, spec)
    return _Trade.apply(_for_positions, _for_heads, packing, group, output)[0]


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, there: Any, back: Any, packing: Packing, group: Any, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.trade = back, packing, group
        return there(tensors, packing, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        back, packing, group = ctx.trade
        return None, None, None, None, *back(grads, packing, group)


def _for_heads(tensors: tuple[Tensor, ...], packing: Packing, group: Any) -> tuple[Tensor, ...]:
    ranks = group.size()
    sent = [x.unflatten(2, (ranks, -1)).movedim(2, 0).flatten(0, 1) for x in tensors]
    return tuple(map(sequence_order(packing, ranks).of, _all_to_all(sent, group)))


def _for_positions(tensors: tuple[Tensor, ...], packing: Packing, group: Any) -> tuple[Tensor, ...]:
    ranks = group.size()
    received = _all_to_all([*map(rank_order(packing, ranks).of, tensors)], group)
    return tuple(x.unflatten(0, (ranks, -1)).movedim(0, 2).flatten(2, 3) for x in received)


def _all_to_all(tensors: list[Tensor], group: Any) -> list[Tensor]:
    sent = [x.contiguous() for x in tensors]
    received = [x.new_empty(x.shape) for x in sent]
    works = [
        dist.all_to_all_single(output, x, group=group, async_op=True)
        for output, x in zip(received, sent, strict=True)
    ]
    for work in works:
        work.wait()
    return received

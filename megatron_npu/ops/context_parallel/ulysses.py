"""Ulysses: trade a share of the positions for a share of the heads, attend, and trade back."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.ops.attention import Spec
from megatron_npu.ops.packing import Packing, rank_order, sequence_order

_Exchange = Callable[[tuple[Tensor, ...], Packing, dist.ProcessGroup], tuple[Tensor, ...]]


def ulysses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spec: Spec,
    packing: Packing,
    group: dist.ProcessGroup,
    attend: Callable[[Tensor, Tensor, Tensor, Spec], Tensor],
) -> Tensor:
    """Return the output for this rank's queries, with an all-to-all before and after `attend`.

    `attend` gets all of the group's positions in order, for this rank's share of the heads.
    """
    ranks, heads = group.size(), query.shape[2] // group.size()
    copies = ranks // math.gcd(key.shape[2], ranks)
    if copies > 1:  # there are too few query groups for each rank to get whole ones
        key, value = (
            x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (key, value)
        )
    spec = replace(spec, slopes=spec.slopes[group.rank() * heads :][:heads])
    if (watch := spec.watch) is not None:
        others = group.rank() * heads, (ranks - 1 - group.rank()) * heads
        spec = replace(spec, watch=lambda own: watch(F.pad(own, others, value=-math.inf)))
    query, key, value = _Trade.apply(_for_heads, _for_positions, packing, group, query, key, value)
    output = attend(query, key, value, spec)
    return _Trade.apply(_for_positions, _for_heads, packing, group, output)[0]


class _Trade(torch.autograd.Function):
    """Runs one exchange in forward, and its inverse in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        there: _Exchange,
        back: _Exchange,
        packing: Packing,
        group: dist.ProcessGroup,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.trade = back, packing, group
        return there(tensors, packing, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        back, packing, group = ctx.trade
        return None, None, None, None, *back(grads, packing, group)


def _for_heads(
    tensors: tuple[Tensor, ...], packing: Packing, group: dist.ProcessGroup
) -> tuple[Tensor, ...]:
    ranks = group.size()
    sent = [x.unflatten(2, (ranks, -1)).movedim(2, 0).flatten(0, 1) for x in tensors]
    return tuple(map(sequence_order(packing, ranks).of, _all_to_all(sent, group)))


def _for_positions(
    tensors: tuple[Tensor, ...], packing: Packing, group: dist.ProcessGroup
) -> tuple[Tensor, ...]:
    ranks = group.size()
    received = _all_to_all([rank_order(packing, ranks).of(x) for x in tensors], group)
    return tuple(x.unflatten(0, (ranks, -1)).movedim(0, 2).flatten(2, 3) for x in received)


def _all_to_all(tensors: list[Tensor], group: dist.ProcessGroup) -> list[Tensor]:
    sent = [x.contiguous() for x in tensors]
    received = [x.new_empty(x.shape) for x in sent]
    works = [
        dist.all_to_all_single(output, x, group=group, async_op=True)
        for output, x in zip(received, sent, strict=True)
    ]
    for work in works:
        work.wait()
    return received

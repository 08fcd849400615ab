"""Each rank's queries attend to all ranks' keys, gathered anew in backward and not kept."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops import attention
from megatron_npu.ops.attention import Attended, Spec
from megatron_npu.ops.cache import once_per_tensor
from megatron_npu.ops.matmul_collectives import all_gather
from megatron_npu.ops.packing import Packing, half_rows, rank_order, sequence_order
from megatron_npu.ops.rows import Rows


def all_gather_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spec: Spec,
    packing: Packing,
    group: dist.ProcessGroup,
) -> Tensor:
    """Return the output for this rank's queries, after an all-gather of the keys and values.

    It serves causal windows and full attention. A mask is over this rank's queries and all keys.
    """
    return _AllGather.apply(query, key, value, list(_halves(spec, packing, group)), packing, group)


def gathered(x: Tensor, packing: Packing, group: dist.ProcessGroup) -> Tensor:
    """All-gather the ranks' rows, and return them in the order of the whole batch."""
    return sequence_order(packing, group.size()).of(all_gather(x, group))


def _scattered(whole: Tensor, packing: Packing, group: dist.ProcessGroup) -> Tensor:
    own = whole.new_empty(len(whole) // group.size(), *whole.shape[1:])
    dist.reduce_scatter_tensor(own, rank_order(packing, group.size()).of(whole), group=group)
    return own


class _Half(NamedTuple):
    queries: Rows
    keys: Rows
    spec: Spec


def _halves(spec: Spec, packing: Packing, group: dist.ProcessGroup) -> Iterator[_Half]:
    """Yield this rank's two chunks of queries, each with the keys that it may see."""
    left, right = spec.window
    for half in (0, 1):
        chunks = packing.chunks(group.size(), group.rank(), half)
        chunks = [
            range(s + c.start, s + c.stop) for s, c in zip(packing.starts, chunks, strict=True)
        ]
        if right is None:  # a sequence that is all padding keeps one key, for the kernel's sake
            pairs = zip(packing.starts, packing.tokens, strict=True)
            seen = [range(start, start + max(tokens, 1)) for start, tokens in pairs]
        else:  # the keys end where the chunk does, which aligns the two
            parts = [part for chunk in chunks for part in packing.cut(chunk)]
            firsts = [packing.document_starts[number] for number, _ in parts]
            chunks = [chunk for _, chunk in parts]
            seen = [
                range(first if left is None else max(first, chunk.start - left), chunk.stop)
                for first, chunk in zip(firsts, chunks, strict=True)
            ]
        rows = half_rows(packing, group.size(), half)
        mask = None if spec.mask is None else _part_of(spec.mask, half, seen[0])
        lengths = (tuple(map(len, spans)) for spans in (chunks, seen))
        yield _Half(rows, Rows(seen), replace(spec, mask=mask).packed(*lengths))


@once_per_tensor(keep=4)  # so that the layers share them until backward
def _part_of(mask: Tensor, half: int, keys: range) -> Tensor:
    mask = mask.chunk(2, dim=2)[half] if mask.shape[2] > 1 else mask
    return (mask[..., keys.start : keys.stop] if mask.shape[3] > 1 else mask).clone()


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        halves: list[_Half],
        packing: Packing,
        group: dist.ProcessGroup,
    ) -> Tensor:
        k, v = (gathered(x, packing, group) for x in (key, value))
        output = query.new_empty(*query.shape[:3], value.shape[3])
        ctx.plan, ctx.statistics = (halves, packing, group), []
        for rows, columns, spec in halves:
            part = attention.forward(rows.of(query), columns.of(k), columns.of(v), spec)
            rows.put(output, part.output)
            ctx.statistics.append((part.maximum, part.total, part.random_state))
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output = ctx.saved_tensors
        halves, packing, group = ctx.plan
        k, v = (gathered(x, packing, group) for x in (key, value))
        d_query, d_k, d_v = query.new_empty(query.shape), torch.zeros_like(k), torch.zeros_like(v)
        for (rows, columns, spec), statistics in zip(halves, ctx.statistics, strict=True):
            operands = rows.of(grad), rows.of(query), columns.of(k), columns.of(v)
            shares = attention.backward(*operands, spec, Attended(rows.of(output), *statistics))
            rows.put(d_query, shares[0])
            columns.add(d_k, shares[1])
            columns.add(d_v, shares[2])
        return d_query, *(_scattered(x, packing, group) for x in (d_k, d_v)), None, None, None

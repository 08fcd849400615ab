"""Ring attention: keys and values go from rank to rank while each attends to those it holds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops import attention, flat
from megatron_npu.ops.attention import FULL, Attended, Spec
from megatron_npu.ops.context_parallel.merging import Merged
from megatron_npu.ops.dispatch import accumulation_type
from megatron_npu.ops.packing import Packing, rows_by_document
from megatron_npu.ops.rows import Rows


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spec: Spec,
    packing: Packing,
    group: dist.ProcessGroup,
) -> Tensor:
    """Return the output for this rank's queries, under causal or full attention.

    It takes no mask and no ALiBi.
    """
    return _Ring.apply(query, key, value, list(_steps(spec, packing, group)), group)


class _Step(NamedTuple):
    queries: Rows
    keys: Rows
    spec: Spec


def _steps(spec: Spec, packing: Packing, group: dist.ProcessGroup) -> Iterator[_Step | None]:
    """Yield what this rank computes with its own keys, then the previous rank's, and so on."""
    ranks, rank = group.size(), group.rank()
    whole, first, second = (0, 1), (0,), (1,)
    for step in range(ranks):
        halves: tuple[tuple[int, ...], ...]
        if step == 0 or spec.window == FULL:
            halves, window = (whole, whole), spec.window
        elif step <= rank:  # that rank's first chunks precede both of ours; its second follow
            halves, window = (whole, first), FULL
        else:  # both its chunks lie between ours
            halves, window = (second, whole), FULL
        queries = rows_by_document(packing, ranks, rank, halves[0])
        keys = rows_by_document(packing, ranks, (rank - step) % ranks, halves[1])
        sides = [[side[n] for n in queries if n in keys] for side in (queries, keys)]
        lengths = (tuple(map(len, side)) for side in sides)
        part = replace(spec, window=window).packed(*lengths)
        yield _Step(Rows(sides[0]), Rows(sides[1]), part) if sides[0] else None


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        steps: list[_Step | None],
        group: dist.ProcessGroup,
    ) -> Tensor:
        ctx.steps, ctx.group, ctx.random_states = steps, group, []
        merged = None
        for step, (k, v) in zip(steps, _circling([key, value], group), strict=True):
            if step is None:  # that rank holds nothing of our documents
                ctx.random_states.append(None)
                continue
            rows, columns, spec = step
            part = attention.forward(rows.of(query), columns.of(k), columns.of(v), spec)
            ctx.random_states.append(part.random_state)
            if merged:
                merged.add(rows, part)
            else:
                merged = Merged(part, is_packed=bool(spec.query_lengths))
        assert merged is not None
        output, *statistics = merged.result()
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, *statistics)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *merged = ctx.saved_tensors
        d_query, *d_kv = (
            x.new_zeros(x.shape, dtype=accumulation_type(x)) for x in (query, key, value)
        )
        arriving = None
        circle = zip(ctx.steps, _circling([key, value], ctx.group), ctx.random_states, strict=True)
        for step, (k, v), random_state in circle:
            shares = []
            if step:
                rows, columns, spec = step
                output, maximum, total = map(rows.of, merged)
                operands = rows.of(grad), rows.of(query), columns.of(k), columns.of(v)
                attended = Attended(output, maximum, total, random_state)
                d_q, *shares = attention.backward(*operands, spec, attended)
                rows.add(d_query, d_q)
            # The gradients follow their keys a step behind, and the last step brings them home.
            d_kv = arriving.wait() if arriving else d_kv
            for accumulated, share in zip(d_kv, shares, strict=False):
                columns.add(accumulated, share)
            arriving = _Shift(d_kv, ctx.group)
        assert arriving is not None
        return *(x.to(query.dtype) for x in (d_query, *arriving.wait())), None, None


def _circling(tensors: list[Tensor], group: dist.ProcessGroup) -> Iterator[list[Tensor]]:
    """Yield each rank's tensors in turn, while the next ones are on their way."""
    for _ in range(group.size() - 1):
        arriving = _Shift(tensors, group)
        yield tensors
        tensors = arriving.wait()
    yield tensors


class _Shift:
    """Send tensors to the next rank, and receive their like from the previous."""

    def __init__(self, tensors: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        members = dist.get_process_group_ranks(group)
        following, previous = (members[(group.rank() + way) % len(members)] for way in (1, -1))
        # As one message, since a batch of HCCL's takes one per peer. It is kept until it has left.
        self._sent = flat.joined(tensors)
        arriving = torch.empty_like(self._sent)
        self._received = flat.parts(arriving, tensors)
        self._works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, self._sent, following, group),
                dist.P2POp(dist.irecv, arriving, previous, group),
            ]
        )

    def wait(self) -> list[Tensor]:
        for work in self._works:
            work.wait()
        return self._received

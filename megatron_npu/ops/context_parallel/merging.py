"""Fold attention over separate keys into attention over all of them, step by step of a ring."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_npu.ops.attention import Attended
from megatron_npu.ops.cache import constant
from megatron_npu.ops.dispatch import accumulation_type
from megatron_npu.ops.rows import Rows
from megatron_npu.ops.trial import Draw, Trial


class Merged:
    """The output in fp32, and the softmax statistics, over the keys seen so far.

    With `is_packed` the parts come from packed input, whose statistics are laid out by token.
    """

    def __init__(self, first: Attended, is_packed: bool) -> None:
        output = first.output.to(accumulation_type(first.output))
        fits = first.lanes is not None and not (is_packed and output.shape[3] % 64)
        self._is_fused, self._is_packed = fits and _KERNEL.passes(output.device), is_packed
        self._state = [output, *self._statistics(first)]

    def add(self, rows: Rows, part: Attended) -> None:
        """Fold in a part that was computed for these rows of the queries."""
        so_far = [rows.of(x) for x in self._state]
        new = [part.output.to(so_far[0].dtype), *self._statistics(part)]
        merged = _on_kernel(so_far, new, self._is_packed) if self._is_fused else _plain(so_far, new)
        if len(part.output) == len(self._state[0]):
            self._state = merged
            return
        for destination, update in zip(self._state, merged, strict=True):
            rows.put(destination, update)

    def result(self) -> list[Tensor]:
        """Return the output, each query's largest score, and its sum of exponentials."""
        output, *statistics = self._state
        return [output, *(x[..., 0].contiguous() for x in statistics)]

    def _statistics(self, part: Attended) -> Sequence[Tensor]:
        """As [s, b, heads, lanes]: the kernel wants the attention kernel's eight."""
        if not self._is_fused:
            return part.maximum[..., None], part.total[..., None]
        # A step outside the attention kernel's limits has none.
        return part.lanes or [
            x[..., None].expand(-1, -1, -1, 8) for x in (part.maximum, part.total)
        ]


def _plain(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    (output, maximum, total), (other_output, other_maximum, other_total) = first, second
    largest = torch.maximum(maximum, other_maximum)
    added = other_total * (other_maximum - largest).exp()
    total = torch.addcmul(added, total, (maximum - largest).exp())
    return [torch.lerp(output, other_output, added / total), largest, total]


def _on_kernel(first: Sequence[Tensor], second: Sequence[Tensor], is_packed: bool) -> list[Tensor]:
    shape = first[0].shape
    if is_packed:  # each token is merged on its own, so all may count as one sequence
        ends = constant((0, shape[0]), torch.int64, first[0].device)
        results = torch.ops.npu.npu_ring_attention_update(
            *(x[:, 0].contiguous() for x in (*first, *second)),
            actual_seq_qlen=ends,
            input_layout="TND",
            input_softmax_layout="TND",
        )
        return [x[:, None] for x in results]
    operands = [
        (x.permute(1, 2, 0, 3) if index else x.flatten(2)).contiguous()
        for side in (first, second)
        for index, x in enumerate(side)
    ]
    output, *statistics = torch.ops.npu.npu_ring_attention_update(*operands)
    return [output.view(shape), *(x.permute(2, 0, 1, 3) for x in statistics)]


def _check(draw: Draw) -> Iterator[tuple[Tensor, Tensor]]:
    def part(batch: int) -> list[Tensor]:
        statistics = draw(24, batch, 3, 1), draw(24, batch, 3, 1).abs() + 1
        return [draw(24, batch, 3, 64).float(), *(x.float().repeat(1, 1, 1, 8) for x in statistics)]

    for batch, is_packed in ((2, False), (1, True)):
        sides = part(batch), part(batch)
        output, *statistics = _plain(*([x, m[..., :1], t[..., :1]] for x, m, t in sides))
        expected = [output, *(x.expand(-1, -1, -1, 8) for x in statistics)]
        yield from zip(_on_kernel(*sides, is_packed), expected, strict=True)


_KERNEL = Trial(
    "npu_ring_attention_update", "merging a ring's steps in one kernel", "the PyTorch form", _check
)

"""Run a layer of DeepSeek's sparse attention on its share of a batch, in any parallel layout.

The keys are small, so every rank gathers all of them. Tensor-parallel ranks exchange their heads
for a share of the queries. So the indexer's work is not repeated, and its loss has all heads.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_npu.layers.gathers import Gather
from megatron_npu.ops import sparse_attention
from megatron_npu.ops.packing import Packing, held_rows, sequence_order
from megatron_npu.ops.sparse_attention import MOST_QUERIES, MOST_SEQUENCES, Indexer, Spec


class Batch(NamedTuple):
    """Where the documents and the padding lie, with the samples one after the other."""

    packing: Packing
    padding: tuple[range, ...]

    @property
    def tokens(self) -> int:
        return sum(self.packing.lengths) - sum(map(len, self.padding))


class Call(NamedTuple):
    """The next queries of a rank, and the one run of keys that they see."""

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    keys: slice
    is_padding: bool

    def within(self, spec: Spec) -> Spec:
        lengths = self.query_lengths, self.key_lengths
        return dataclasses.replace(spec, query_lengths=lengths[0], key_lengths=lengths[1])


class Share:
    """One rank's queries in a batch. Tensors are [rows, ...], with the samples in turn."""

    def __init__(self, batch: Batch, tp_group: ProcessGroup, cp_group: ProcessGroup) -> None:
        self._batch, self._tp, self._cp = batch, tp_group, cp_group
        place = cp_group.size(), cp_group.rank(), tp_group.size(), tp_group.rank()
        self.calls = _calls(batch, *place)

    def all_keys(self, key: Tensor) -> Tensor:
        """Gather the context-parallel ranks' keys."""
        if self._cp.size() == 1:
            return key
        whole = Gather(key, self._cp, overlap=False).result
        return sequence_order(self._batch.packing, self._cp.size()).of(whole)

    def indexer_of_each_call(self, indexer: Indexer) -> list[Indexer]:
        """Take an indexer that all tensor-parallel ranks have whole."""
        query, weights = (
            self._by_call(x.chunk(self._tp.size())[self._tp.rank()])
            for x in (indexer.query, indexer.weights)
        )
        key = self.all_keys(indexer.key)
        return list(map(Indexer, query, [key[call.keys] for call in self.calls], weights))

    def select(self, indexers: list[Indexer], spec: Spec) -> list[Tensor]:
        pairs = zip(indexers, self.calls, strict=True)
        return [sparse_attention.select(indexer, call.within(spec)) for indexer, call in pairs]

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        indices: list[Tensor],
        spec: Spec,
        students: list[Indexer] | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the output of this rank's heads, and the sum of its real queries' losses."""
        queries, key = self._by_call(self._with_all_heads(query)), self.all_keys(key)
        outputs, total = [], key.new_zeros((), dtype=torch.float32)
        for number, call in enumerate(self.calls):
            student = students[number] if students else None
            operands = queries[number], key[call.keys], indices[number], call.within(spec)
            output, loss = sparse_attention.attention(
                *operands, None if call.is_padding else student
            )
            outputs.append(output)
            if student is not None:  # backward has collectives, which every rank must reach
                total = total + (sum(x[:0].sum() for x in student) if loss is None else loss)
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return self._with_own_heads(output), total

    def _by_call(self, x: Tensor) -> Sequence[Tensor]:
        return x.split([sum(call.query_lengths) for call in self.calls])

    def _with_all_heads(self, x: Tensor) -> Tensor:
        if self._tp.size() == 1:
            return x
        by_sender = all_to_all(self._tp, x).unflatten(0, (self._tp.size(), -1))
        return by_sender.transpose(0, 1).flatten(1, 2)

    def _with_own_heads(self, x: Tensor) -> Tensor:
        if self._tp.size() == 1:
            return x
        by_receiver = x.unflatten(1, (self._tp.size(), -1)).transpose(0, 1).flatten(0, 1)
        return all_to_all(self._tp, by_receiver)


@functools.lru_cache(maxsize=64)
def _calls(batch: Batch, cp_size: int, cp_rank: int, tp_size: int, tp_rank: int) -> list[Call]:
    """Put as many whole documents into each call as the kernels take."""
    calls: list[Call] = []
    held = held_rows(batch.packing, cp_size, cp_rank).ranges
    for queries, keys, is_padding in _pieces(batch, _part_of(held, tp_size, tp_rank)):
        call = Call((len(queries),), (len(keys),), slice(keys.start, keys.stop), is_padding)
        if calls and _may_follow(calls[-1], call):
            last = calls.pop()
            lengths = last.query_lengths + call.query_lengths, last.key_lengths + call.key_lengths
            call = Call(*lengths, slice(last.keys.start, keys.stop), is_padding)
        calls.append(call)
    return calls


def _may_follow(first: Call, second: Call) -> bool:
    is_adjacent = first.keys.stop == second.keys.start and first.is_padding == second.is_padding
    return is_adjacent and len(first.query_lengths) < MOST_SEQUENCES


def _part_of(spans: Sequence[range], parts: int, part: int) -> Iterator[range]:
    """Yield one of several equal parts of these rows."""
    size = sum(map(len, spans)) // parts
    start = part * size
    for span in spans:
        if own := span[max(start, 0) : max(start + size, 0)]:
            yield own
        start -= len(span)


def _pieces(batch: Batch, spans: Iterator[range]) -> Iterator[tuple[range, range, bool]]:
    """Cut rows where a document or padding starts. Yield each piece, its keys and if it pads."""
    edges = [edge for rows in batch.padding for edge in (rows.start, rows.stop)]
    for span in spans:
        for document, rows in batch.packing.cut(span):
            inner = edges[bisect.bisect(edges, rows.start) : bisect.bisect_left(edges, rows.stop)]
            cuts = sorted({*rows[::MOST_QUERIES], *inner, rows.stop})
            for start, stop in itertools.pairwise(cuts):
                keys = range(batch.packing.document_starts[document], stop)
                yield range(start, stop), keys, bisect.bisect(edges, start) % 2 == 1

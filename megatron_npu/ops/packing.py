"""Where the sequences of a packed batch lie, on one rank or split over several.

Context parallelism cuts each sequence into two chunks per rank. A rank holds one from the front
and its mirror image from the back, so that all have the same share of causal attention's work.
An unpacked batch is one sequence, as its rows are positions in all its samples.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_npu.ops.rows import Rows


@dataclass(frozen=True)
class Packing:
    """The lengths of the sequences in a batch. It is hashable, so derived rows are cached."""

    lengths: tuple[int, ...]  # over all ranks, with padding; none is 0
    tokens: tuple[int, ...]  # how many of each are not padding, which comes last
    # The lengths of the pieces within which causal attention stays, if those are not the sequences.
    # They may end anywhere, and do not change which rank holds a row.
    documents: tuple[int, ...] = ()

    @classmethod
    def unpadded(cls, *lengths: int) -> "Packing":
        return cls(lengths, lengths)

    @property
    def is_padded(self) -> bool:
        return self.tokens != self.lengths

    @functools.cached_property
    def starts(self) -> list[int]:
        """The first row of each sequence in the whole batch."""
        return [0, *itertools.accumulate(self.lengths[:-1])]

    @functools.cached_property
    def document_starts(self) -> list[int]:
        """The first row of each document in the whole batch, and the batch's end."""
        return [0, *itertools.accumulate(self.documents or self.lengths)]

    def cut(self, rows: range) -> Iterator[tuple[int, range]]:
        """Yield the number of each document among these rows of the batch, and its part of them."""
        starts = self.document_starts
        for n in range(
            bisect.bisect(starts, rows.start) - 1, bisect.bisect_left(starts, rows.stop)
        ):
            yield n, range(max(starts[n], rows.start), min(starts[n + 1], rows.stop))

    def share(self, parts: int) -> tuple[int, ...]:
        """Return the length of each sequence's pieces, when it is cut into `parts`."""
        return tuple(length // parts for length in self.lengths)

    def rows(self, positions: list[range]) -> Rows:
        """Return the rows of the whole batch that hold these positions, one range per sequence."""
        pairs = zip(self.starts, positions, strict=True)
        return Rows(range(start + span.start, start + span.stop) for start, span in pairs)

    def chunks(self, ranks: int, rank: int, half: int) -> list[range]:
        """Return the positions in each sequence of a rank's first (0) or second (1) chunk."""
        number = 2 * ranks - 1 - rank if half else rank
        return [range(number * size, (number + 1) * size) for size in self.share(2 * ranks)]

    def positions(self, ranks: int, rank: int) -> list[tuple[int, range]]:
        """Return what a rank holds, in its order: a sequence's number, and positions in it."""
        if ranks == 1:
            return list(enumerate(map(range, self.lengths)))
        halves = zip(self.chunks(ranks, rank, 0), self.chunks(ranks, rank, 1), strict=True)
        return [(number, span) for number, both in enumerate(halves) for span in both]


@functools.lru_cache(maxsize=64)
def held_rows(packing: Packing, ranks: int, rank: int) -> Rows:
    """Return a rank's rows in the whole batch."""
    starts, held = packing.starts, packing.positions(ranks, rank)
    return Rows(range(starts[n] + span.start, starts[n] + span.stop) for n, span in held)


@functools.lru_cache(maxsize=64)
def half_rows(packing: Packing, ranks: int, half: int) -> Rows:
    """Return the first (0) or second (1) chunks among a rank's own rows."""
    firsts = zip(packing.starts, packing.share(2 * ranks), strict=True)
    return Rows(range(s // ranks + half * n, s // ranks + (half + 1) * n) for s, n in firsts)


@functools.lru_cache(maxsize=256)
def rows_by_document(
    packing: Packing, ranks: int, rank: int, halves: tuple[int, ...]
) -> dict[int, range]:
    """Return which of a rank's own rows each document has, in the chunks that are named."""
    found: dict[int, range] = {}
    own = 0
    for place, (number, chunk) in enumerate(packing.positions(ranks, rank)):
        first = packing.starts[number] + chunk.start
        for document, part in packing.cut(range(first, first + len(chunk))):
            if place % 2 in halves:
                start = found[document].start if document in found else own
                found[document] = range(start, own + len(part))
            own += len(part)
    return found


@functools.lru_cache(maxsize=64)
def rank_order(packing: Packing, ranks: int) -> Rows:
    """Return the reordering of the whole batch into rank 0's rows, then rank 1's, and so on."""
    return Rows(span for rank in range(ranks) for span in held_rows(packing, ranks, rank).ranges)


@functools.lru_cache(maxsize=64)
def sequence_order(packing: Packing, ranks: int) -> Rows:
    """Return the inverse of `rank_order`."""
    per_rank = sum(packing.lengths) // ranks
    owners = [(rank, 0) for rank in range(ranks)] + [(rank, 1) for rank in reversed(range(ranks))]
    firsts = (
        (rank * per_rank + start // ranks + half * size, size)
        for start, size in zip(packing.starts, packing.share(2 * ranks), strict=True)
        for rank, half in owners
    )
    return Rows(range(first, first + size) for first, size in firsts)


@functools.lru_cache(maxsize=64)
def padding_rows(packing: Packing, ranks: int, rank: int) -> Rows:
    """Return the padding among a rank's own rows."""
    ranges, end = [], 0
    for number, span in packing.positions(ranks, rank):
        end += len(span)
        ranges.append(range(end - min(len(span), span.stop - packing.tokens[number]), end))
    return Rows(ranges)

"""Simulate when each pass runs in Megatron's 1F1B pipeline schedules, plain and interleaved."""

from collections.abc import Sequence
from typing import NamedTuple


class Pass(NamedTuple):
    """One forward or backward pass of a micro-batch through a stage. Times are in seconds."""

    is_forward: bool
    micro_batch: int
    stage: int  # chunk * ranks + rank
    start: float
    end: float


def warm_up(rank: int, ranks: int, chunks: int, micro_batches: int) -> int:
    """Return how many forward passes a rank runs before it alternates forward and backward."""
    later = ranks - rank - 1
    ahead = later if chunks == 1 else 2 * later + (chunks - 1) * ranks
    return min(ahead, micro_batches * chunks)


def order(rank: int, ranks: int, chunks: int, micro_batches: int) -> list[tuple[bool, int, int]]:
    """Return a rank's passes in running order, as (is_forward, micro_batch, stage)."""
    count = micro_batches * chunks
    ahead = warm_up(rank, ranks, chunks, micro_batches)
    forward, backward = [], []
    for index in range(count):
        turn, within = divmod(index, ranks)
        micro_batch, chunk = turn // chunks * ranks + within, turn % chunks
        forward.append((True, micro_batch, chunk * ranks + rank))
        backward.append((False, micro_batch, (chunks - 1 - chunk) * ranks + rank))
    steady = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
    return forward[:ahead] + steady + backward[count - ahead :]


def timeline(
    forward: Sequence[float], backward: Sequence[float], ranks: int, micro_batches: int
) -> list[list[Pass]]:
    """Return each rank's passes with their times, given the seconds that each stage takes."""
    stages = len(forward)
    orders = [order(rank, ranks, stages // ranks, micro_batches) for rank in range(ranks)]
    passes: list[list[Pass]] = [[] for _ in orders]
    ends: dict[tuple[bool, int, int], float] = {}
    unblocked = list(range(ranks))
    while unblocked:
        rank = unblocked.pop()
        done, planned = passes[rank], orders[rank]
        before = len(done)
        while len(done) < len(planned):
            current = planned[len(done)]
            is_forward, micro_batch, stage = current
            source = stage - 1 if is_forward else stage + 1
            ready = ends.get((is_forward, micro_batch, source)) if 0 <= source < stages else 0.0
            if ready is None:  # a neighbour has yet to run the pass that feeds this one
                break
            start = max(ready, done[-1].end if done else 0.0)
            ends[current] = start + (forward[stage] if is_forward else backward[stage])
            done.append(Pass(*current, start, ends[current]))
        if len(done) > before:
            unblocked += {(rank - 1) % ranks, (rank + 1) % ranks}
    return passes

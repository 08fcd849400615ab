"""When each pass runs in Megatron's pipeline schedules, plain and interleaved."""

from collections.abc import Sequence
from typing import NamedTuple


class Pass(NamedTuple):
    is_forward: bool
    micro_batch: int
    stage: int  # chunk * ranks + rank
    start: float
    end: float


def warm_up(rank: int, ranks: int, chunks: int, micro_batches: int) -> int:
    """The forward passes that a rank runs before it starts to alternate."""
    later = ranks - rank - 1
    return min(later if chunks == 1 else 2 * later + (chunks - 1) * ranks, micro_batches * chunks)


def order(rank: int, ranks: int, chunks: int, micro_batches: int) -> list[tuple[bool, int, int]]:
    """A rank's passes, as (is_forward, micro_batch, stage)."""
    count, ahead = micro_batches * chunks, warm_up(rank, ranks, chunks, micro_batches)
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
    """Each rank's passes, given each stage's seconds."""
    stages = len(forward)
    orders = [order(rank, ranks, stages // ranks, micro_batches) for rank in range(ranks)]
    passes: list[list[Pass]] = [[] for _ in orders]
    ends: dict[tuple[bool, int, int], float] = {}
    unblocked = list(range(ranks))
    while unblocked:
        done, planned = passes[rank := unblocked.pop()], orders[rank]
        before = len(done)
        while len(done) < len(planned):
            is_forward, micro_batch, stage = current = planned[len(done)]
            source, ready = stage + (-1 if is_forward else 1), 0.0
            if (
                0 <= source < stages
                and (ready := ends.get((is_forward, micro_batch, source), -1)) < 0
            ):
                break
            start = max(ready, done[-1].end if done else 0.0)
            ends[current] = start + (forward if is_forward else backward)[stage]
            done.append(Pass(*current, start, ends[current]))
        if len(done) > before:
            unblocked += {(rank - 1) % ranks, (rank + 1) % ranks}
    return passes

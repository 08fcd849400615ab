"""Check that two ranks enter the collectives that they share in the same order.

Collectives on two groups have separate streams, so here they can overtake each other. On hardware
that depends on free cores and links, and may deadlock.
"""

import collections
import os

import torch.distributed as dist

from megatron_npu.emulator.races import findings

_REMEMBERED = 256

# By the other rank's address: how many collectives we have entered with it, and the last ones.
_counts: collections.Counter[str] = collections.Counter()
_recent: dict[tuple[str, int], str] = {}


def enter(peer: str, description: str) -> int:
    """Note a collective that includes a peer, and return its number among those."""
    _counts[peer] += 1
    _recent[peer, _counts[peer] % _REMEMBERED] = description
    return _counts[peer]


def compare(peer: str, peers_rank: int, own_turn: int, peers_turn: int, peers_line: str) -> None:
    """Report a collective that the peer has entered earlier in its order than this rank."""
    if peers_turn < own_turn < peers_turn + _REMEMBERED:
        first, second = (_recent[peer, turn % _REMEMBERED] for turn in (peers_turn, own_turn))
        rank = dist.get_rank()
        findings.report(
            f"Ranks {rank} and {peers_rank} enter collectives in different orders, which can hang:"
            f"\n  rank {rank} first enters {first},\n  and then {second};"
            f"\n  rank {peers_rank} enters that second one first, at {peers_line}"
        )


def forget() -> None:
    _counts.clear()


os.register_at_fork(after_in_child=forget)

"""FSDP's format, in which PyTorch saves each parameter under its own name.

FSDP knows nothing of tensor parallelism. So with that, each tensor-parallel rank's weights,
optimizer state and random states lie one level deeper, under a key of their own.
"""

import re
from collections.abc import Iterable
from typing import Any

WEIGHT = re.compile(r"model\.(tp_rank_(?P<rank>\d+)\.)?(?P<name>.+)")
_PER_RANK = ("model", "optimizer", "rng_state")


def nest(state: dict[str, Any], tensor_rank: int) -> None:
    """Move the parts of a state that differ between the ranks under this rank's key."""
    for name in _PER_RANK:
        if state.get(name):
            state[name] = {f"tp_rank_{tensor_rank}": state[name]}


def unnest(state: dict[str, Any], tensor_rank: int) -> None:
    """Undo `nest`."""
    for name in _PER_RANK:
        if state.get(name):
            state[name] = state[name][f"tp_rank_{tensor_rank}"]


def tensor_ranks(keys: Iterable[str]) -> int:
    """Return the tensor-parallel size that saved these keys."""
    return len({found["rank"] for key in keys if (found := WEIGHT.fullmatch(key))})

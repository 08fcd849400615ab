"""The operands of one call of sparse attention."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Indexer(NamedTuple):
    """What scores the keys: a key's score is the sum over the heads of weight * relu(q . k)."""

    query: Tensor  # [queries, heads, width]
    key: Tensor  # [keys, width]
    weights: Tensor  # [queries, heads]


@dataclass(frozen=True)
class Spec:
    """Packed causal sequences. The last query of each has the position of its last key."""

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    topk: int
    scale: float
    # A key's first channels are its value, and the others are rotary.
    value_width: int
    relu: bool = True
    # The indexer's loss is over the chosen keys, and not over all that a query may see.
    sparse_loss: bool = True
    # Otherwise everything runs in plain operators.
    fused: bool = True

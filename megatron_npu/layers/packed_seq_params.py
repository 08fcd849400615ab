"""Read and check the sequence lengths in Megatron's `PackedSeqParams`.

Reading them is a host sync, so it is done once per forward pass and not once per layer.
"""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING

from torch import Tensor

from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.ops.cache import once_per_tensor
from megatron_npu.ops.packing import Packing

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams


def is_packed(params: PackedSeqParams | None) -> bool:
    """Whether the input is packed. Parameters that describe a packing only in part are refused."""
    if params is None or (params.qkv_format != "thd" and params.cu_seqlens_q is None):
        return False
    if params.qkv_format == "sbhd" and len(set(_lengths(params.cu_seqlens_q))) == 1:
        return False  # one sequence to a row, as LLaVA says under sequence parallelism
    if params.qkv_format != "thd" or params.cu_seqlens_q is None or params.cu_seqlens_kv is None:
        raise UnsupportedError(
            "PackedSeqParams needs qkv_format='thd', cu_seqlens_q and cu_seqlens_kv. For a padded "
            "batch, leave it out and pass a mask."
        )
    return True


def read_params(
    params: PackedSeqParams, queries: int, keys: int, ranks: int
) -> tuple[Packing, Packing]:
    """Return the packings of this many queries and keys, counted over all `ranks`."""
    sides = []
    for side, rows in (("q", queries), ("kv", keys)):
        ends = getattr(params, f"cu_seqlens_{side}")
        padded_ends = getattr(params, f"cu_seqlens_{side}_padded")
        sides.append(read_packing(ends, padded_ends, rows, ranks))
        # RoPE has angles for that many positions only.
        longest = getattr(params, f"max_seqlen_{side}")
        if isinstance(longest, int) and longest < max(sides[-1].tokens):
            raise OptionError(
                f"max_seqlen_{side} is {longest}, but a sequence has {max(sides[-1].tokens)} "
                "tokens. Count whole sequences, also under context parallelism."
            )
    if len(sides[0].lengths) != len(sides[1].lengths):
        raise OptionError("Packed queries and keys must have as many sequences that are not empty.")
    return sides[0], sides[1]


def read_packing(ends: Tensor, padded_ends: Tensor | None, rows: int, ranks: int) -> Packing:
    """Turn cumulative lengths into the packing of `rows` rows, which `ranks` ranks share."""
    tokens = _lengths(ends)
    return _packing(tokens if padded_ends is None else _lengths(padded_ends), tokens, rows, ranks)


@once_per_tensor(per_pass=True)
def _lengths(cu_seqlens: Tensor) -> tuple[int, ...]:
    ends = cu_seqlens.flatten().tolist()
    lengths = tuple(end - start for start, end in itertools.pairwise(ends))
    if cu_seqlens.is_floating_point() or not lengths or ends[0] != 0 or min(lengths) < 0:
        raise OptionError(
            f"cu_seqlens must be whole numbers that start at 0 and never fall, not {ends[:8]}..."
        )
    return lengths


@functools.lru_cache(maxsize=64)
def _packing(lengths: tuple[int, ...], tokens: tuple[int, ...], rows: int, ranks: int) -> Packing:
    if len(lengths) != len(tokens) or any(
        length < count for length, count in zip(lengths, tokens, strict=True)
    ):
        raise OptionError("The padded cu_seqlens must give each sequence at least its own length.")
    if sum(lengths) > rows:
        raise OptionError(f"cu_seqlens ends at {sum(lengths)}, but the batch has {rows} tokens.")
    # Whatever follows the last sequence is padding.
    pairs = zip((*lengths, rows - sum(lengths)), (*tokens, 0), strict=True)
    not_empty = [(length, count) for length, count in pairs if length]
    packing = Packing(*zip(*not_empty, strict=True))
    if ranks > 1 and (uneven := [n for n in packing.lengths if n % (2 * ranks)]):
        raise OptionError(
            f"Context parallelism over {ranks} ranks cuts each sequence into {2 * ranks} equal "
            f"chunks, and one has {uneven[0]} tokens. Pad each to a multiple of {2 * ranks}, and "
            "for packed input set cu_seqlens_q_padded and cu_seqlens_kv_padded."
        )
    return packing


def read_unpacked(rows: int, ranks: int) -> Packing:
    """Return the packing of one sequence, after checking that `ranks` can share it."""
    return _packing((rows,), (rows,), rows, ranks)

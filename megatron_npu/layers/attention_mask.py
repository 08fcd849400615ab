"""Check and simplify the attention masks that Megatron passes.

A mask that only says "causal" is dropped, so that the faster causal kernels run. Finding that out
takes a host sync, so it is done once per mask and not once per layer.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.weak import WeakIdKeyDictionary

from megatron_npu.errors import OptionError
from megatron_npu.ops.cache import once_per_tensor
from megatron_npu.ops.context_parallel.all_gather import gathered
from megatron_npu.ops.packing import Packing, held_rows

_passes = WeakIdKeyDictionary()


class Scores(NamedTuple):
    """The shape of a rank's scores. Under context parallelism it has only some queries."""

    batch: int
    heads: int
    queries: int
    keys: int  # of all ranks
    cp_group: ProcessGroup | None = None

    @property
    def ranks(self) -> int:
        return 1 if self.cp_group is None else self.cp_group.size()

    @property
    def shapes_of_tokens(self) -> tuple[tuple[int, int], ...]:
        """The shapes of a mask with one entry per token: for all keys, or for this rank's."""
        return (self.batch, self.keys), (self.batch, self.keys // self.ranks)

    def is_spanned_by(self, mask: Tensor) -> bool:
        """Whether a mask has a row for each query and a column for each key."""
        rows = self.queries, self.queries * self.ranks
        return mask.dim() > 1 and mask.shape[-2] in rows and mask.shape[-1] == self.keys


class Masking(NamedTuple):
    """What attention hides: the future if `causal`, and whatever `mask` hides."""

    causal: bool
    mask: Tensor | None  # four dimensions; True hides
    may_hide_all_keys: bool = True  # from some query


def read_mask(mask: Tensor | None, scores: Scores, *, causal: bool, reader: object) -> Masking:
    """Return the simplest `Masking` that hides what `mask` does, and the future too if `causal`.

    `reader` is the layer that asks. The layers of one forward pass share one answer.
    """
    if mask is None:
        return Masking(causal, None)
    if not (2 <= mask.dim() <= 4 and _fits((1, 1, *mask.shape)[-4:], scores)):
        raise OptionError(
            f"An attention mask of shape {tuple(mask.shape)} does not broadcast to the scores, "
            f"{scores[:4]}. Give a padding mask the shape [batch, 1, 1, keys], True where hidden."
        )
    if mask.dtype not in (torch.bool, torch.uint8):
        raise OptionError(f"An attention mask is boolean, True where hidden, not {mask.dtype}.")
    return _simplified(mask, scores, causal, _forward_pass(mask, reader))


def _fits(shape: tuple[int, ...], scores: Scores) -> bool:
    batch, heads, queries, keys = shape
    is_own_padding = queries == 1 and keys * scores.ranks == scores.keys
    return (
        batch in (1, scores.batch)
        and heads in (1, scores.heads)
        and queries in (1, scores.queries, scores.queries * scores.ranks)
        and (keys in (1, scores.keys) or is_own_padding)
    )


def _forward_pass(mask: Tensor, reader: object) -> int:
    """Count the forward passes that have used a mask, as a key for the cached answer.

    A layer that reads a mask again starts a new pass, because numpy or `.data` may have refilled
    the mask without torch noticing.
    """
    count, readers = _passes.get(mask, (0, set()))
    if id(reader) in readers:
        count, readers = count + 1, set()
    _passes[mask] = count, readers | {id(reader)}
    return count


@once_per_tensor()
def _simplified(mask: Tensor, scores: Scores, causal: bool, forward_pass: int) -> Masking:
    hidden = mask[(None,) * (4 - mask.dim())].to(torch.bool, copy=True)
    positions = torch.arange(scores.keys - scores.queries, scores.keys, device=mask.device)
    if (group := scores.cp_group) is not None:
        packing = Packing.unpadded(scores.keys)
        positions = held_rows(packing, group.size(), group.rank()).index(mask.device)
        if hidden.shape[2] > scores.queries:
            hidden = hidden.index_select(2, positions)
        if 1 < hidden.shape[3] < scores.keys:  # as int8, which HCCL is sure to gather
            hidden = gathered(hidden.movedim(3, 0).char(), packing, group).movedim(0, 3).bool()
    if hidden.shape[2] == 1:
        return Masking(causal, hidden)

    # Worth one host sync: causal kernels skip half the work, and read no mask.
    future = torch.arange(scores.keys, device=mask.device) > positions[:, None]
    own_key = hidden.expand(-1, -1, -1, scores.keys).gather(3, _own_columns(hidden, positions))
    findings = torch.stack(
        [(future & ~hidden).any(), (hidden & ~future).any(), own_key.any()]
    ).int()
    if group is not None:  # all ranks must choose the same collectives
        dist.all_reduce(findings, group=group)
    shows_future, hides_past, hides_own_key = findings.tolist()
    causal = causal or not shows_future
    may_hide_all_keys = bool(hides_own_key) or scores.queries > scores.keys
    return Masking(causal, None if causal and not hides_past else hidden, may_hide_all_keys)


def _own_columns(hidden: Tensor, positions: Tensor) -> Tensor:
    return positions.clamp(min=0)[:, None].expand(*hidden.shape[:3], 1)


def document_lengths(mask: Tensor | None) -> tuple[int, ...] | None:
    """Return the lengths that stand in the place of a mask, as `features.documents` passes them."""
    if isinstance(mask, Tensor) and mask.dim() == 1 and mask.dtype == torch.int32:
        return tuple(mask.tolist())
    return None

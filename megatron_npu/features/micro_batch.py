"""Let every rank know the padding and the attention mask of the micro-batch that it is running.

NVIDIA's scripts read a batch on the first and the last pipeline stage only, and pass no padding to
the model. But MoE layers on any stage must leave padding out of their losses, and any attention
layer needs the batch's mask. In such runs every rank builds the dataset and reads each batch before
the script does.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor

from megatron_npu.data.collation import IS_PADDING
from megatron_npu.errors import UnsupportedError
from megatron_npu.features import documents
from megatron_npu.layers.packed_seq_params import read_unpacked
from megatron_npu.ops.packing import held_rows
from megatron_npu.ops.transfer import to_device
from megatron_npu.patching import holding
from megatron_npu.settings.options import get, parsed_arguments


@dataclass(frozen=True)
class MicroBatch:
    """A whole micro-batch on the host, before context parallelism splits it."""

    is_padding: Tensor | None  # [batch, positions]
    loss_mask: Tensor
    attention_mask: Tensor | None
    document_lengths: Tensor | None = None

    @functools.cached_property
    def targets(self) -> int:
        """The number of tokens that count in the loss."""
        return int(self.loss_mask.sum())

    @functools.cached_property
    def lengths(self) -> Tensor:
        """Each sample's length without its padding, on the device."""
        assert self.is_padding is not None
        return to_device((~self.is_padding).sum(1).float())

    @functools.cached_property
    def padded_rows(self) -> tuple[range, ...]:
        """The runs of padding, with the samples one after the other."""
        if self.is_padding is None:
            return ()
        edges = F.pad(self.is_padding.flatten(), (1, 1)).diff().nonzero().view(-1, 2)
        return tuple(itertools.starmap(range, edges.tolist()))

    @functools.cached_property
    def own_padding(self) -> Tensor:
        """The padding of this context-parallel rank, as [positions, batch] on the device."""
        assert self.is_padding is not None
        return to_device(own_positions(self.is_padding).t().contiguous())


_current: ContextVar[MicroBatch | None] = ContextVar("micro_batch", default=None)
_notes: ContextVar[dict[Any, Any] | None] = ContextVar("micro_batch_notes", default=None)
# The arguments of the run whose datasets were built on every rank, if any were.
_read_by_all_in: object = None


def current() -> MicroBatch | None:
    """Return the micro-batch in this forward pass, if the run is one in which all ranks read it."""
    return _current.get()


def notes() -> dict[Any, Any] | None:
    """Return where the layers of this micro-batch leave things for each other, under a schedule."""
    return _notes.get()


def own_positions(x: Tensor) -> Tensor:
    """Return this context-parallel rank's share of [batch, positions], or of a mask's queries."""
    group, dim = parallel_state.get_context_parallel_group(), 2 if x.dim() == 4 else 1
    if group.size() == 1:
        return x
    rows = held_rows(read_unpacked(x.shape[dim], group.size()), group.size(), group.rank())
    return x.index_select(dim, rows.index(x.device))


def ranks_that_build(is_built_on_rank: Callable[[], bool]) -> Callable[[], bool]:
    """Widen a script's choice of the ranks that build a GPT dataset to all, if the run needs it."""
    global _read_by_all_in
    args = parsed_arguments()
    if args is None:
        return is_built_on_rank
    has_own_losses = get(args, "num_experts") or get(args, "dsa_indexer_loss_coeff")
    has_padded_losses = get(args, "is_instruction_dataset") and has_own_losses
    is_pipelined = (get(args, "pipeline_model_parallel_size") or 1) > 1
    has_masked_stages = is_pipelined and get(args, "create_attention_mask_in_dataloader")
    if has_padded_losses or has_masked_stages or documents.are_in_use():
        _read_by_all_in = args
    elif not get(args, "full_validation"):  # for which Megatron asks each rank for its set's length
        return is_built_on_rank
    return lambda: True


def is_read_by_all_ranks() -> bool:
    return _read_by_all_in is not None and _read_by_all_in is parsed_arguments()


@contextmanager
def reading(batches: Iterator[Any] | None) -> Iterator[Iterator[Any] | None]:
    """Make the next batch the current one, and yield an iterator that still starts with it."""
    if batches is None or not is_read_by_all_ranks():
        with _as_current(None, {}):
            yield batches
        return
    batch = dict(next(batches))
    masks = batch["loss_mask"], batch.get("attention_mask"), documents.lengths_in(batch)
    known = MicroBatch(batch.pop(IS_PADDING, None), *masks)
    with _as_current(known, {}):
        yield itertools.chain([batch], iter(batches.__next__, None))


def remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Bind a function to the current micro-batch, since it is recomputed after others have run."""
    known, its_notes = current(), notes()
    if its_notes is None:
        return function

    def in_its_micro_batch(*args: Any, **kwargs: Any) -> Any:
        with _as_current(known, its_notes):
            return function(*args, **kwargs)

    return in_its_micro_batch


def with_attention_mask(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Complete the arguments of a GPT's `forward`, on a stage to which the script gives no mask."""
    known = current()
    given = args[2] if len(args) > 2 else kwargs.get("attention_mask")
    if given is not None and documents.is_packed(parsed_arguments()) and known is not None:
        raise UnsupportedError("This script passes a mask of its own, so it cannot use --pack.")
    if known is None or given is not None:
        return args, kwargs
    mask = known.document_lengths
    if known.attention_mask is not None:
        mask = to_device(own_positions(known.attention_mask))
    if mask is None:
        return args, kwargs
    if len(args) > 2:
        return (*args[:2], mask, *args[3:]), kwargs
    return args, kwargs | {"attention_mask": mask}


@contextmanager
def _as_current(known: MicroBatch | None, its_notes: dict[Any, Any]) -> Iterator[None]:
    with holding(_current, known), holding(_notes, its_notes):
        yield

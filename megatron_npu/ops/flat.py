"""Treat many small tensors as one, since on an NPU a launch takes longer than a small kernel."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# In elements. Joining a tensor below SMALL moves fewer bytes than a launch is worth.
SMALL = 2**20
MOST_JOINED = 2**24
_LONGEST_RUN = 2**26  # of large tensors, which are copied once when they are first pooled


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def batches(tensors: Sequence[Tensor], eligible: Sequence[bool]) -> Iterator[list[int]]:
    """Yield the indices of all the tensors: those worth joining together, and the others alone."""
    batch: list[int] = []
    size = 0
    for index, tensor in enumerate(tensors):
        if not (eligible[index] and tensor.is_contiguous() and 0 < tensor.numel() < SMALL):
            yield [index]
            continue
        if size + tensor.numel() > MOST_JOINED:
            yield batch
            batch, size = [], 0
        batch.append(index)
        size += tensor.numel()
    if batch:
        yield batch


def runs(tensors: Sequence[Tensor], indices: Sequence[int]) -> list[list[int]]:
    """Split some of the tensors' indices into those that lie back to back, in memory's order."""
    found: list[list[int]] = []
    size = 0
    for index in sorted(indices, key=lambda index: tensors[index].data_ptr()):
        size += tensors[index].numel()
        if found and size <= _LONGEST_RUN and _follows(tensors[found[-1][-1]], tensors[index]):
            found[-1].append(index)
        else:
            found.append([index])
            size = tensors[index].numel()
    return found


def _follows(first: Tensor, second: Tensor) -> bool:
    is_shared = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    is_dense = first.is_contiguous() and second.is_contiguous()
    return is_shared and is_dense and first.data_ptr() + first.nbytes == second.data_ptr()


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Return the tensors as one, to read: a view if they lie back to back, and else a copy."""
    flat = span(tensors)
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]) if flat is None else flat


def pooled(tensors: Sequence[Tensor]) -> Tensor:
    """Return the tensors as one view, to write to, after moving them together if need be.

    Nothing else may alias them, because an alias would stay behind.
    """
    flat = span(tensors)
    if flat is None:
        flat = joined(tensors)
        for tensor, part in zip(tensors, parts(flat, tensors), strict=True):
            tensor.data = part
    return flat


def copy_(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its destination, casting as need be, in few launches.

    An NPU's `_foreach_copy_` is sure to be fused only within one dtype, so small sources are joined
    and cast first.
    """
    eligible = [
        source.device.type == "npu"
        and (source.dtype, destination.dtype) == (sources[0].dtype, destinations[0].dtype)
        for destination, source in zip(destinations, sources, strict=True)
    ]
    for batch in batches(sources, eligible):
        targets = [destinations[i].detach() for i in batch]
        if len(batch) == 1:
            targets[0].copy_(sources[batch[0]])
        else:
            cast = joined([sources[i] for i in batch]).to(targets[0].dtype)
            torch._foreach_copy_(targets, parts(cast, targets))
            del cast  # before the next one is made


def span(tensors: Sequence[Tensor]) -> Tensor | None:
    """Return one view of all the tensors, if they lie back to back in one storage."""
    first, size = tensors[0].detach(), 0
    for tensor in tensors:
        follows = tensor.data_ptr() == first.data_ptr() + size * first.itemsize
        if not (follows and tensor.is_contiguous()):
            return None
        size += tensor.numel()
    # Separate allocations can be neighbours by chance.
    fits = (first.storage_offset() + size) * first.itemsize <= first.untyped_storage().nbytes()
    return first.as_strided((size,), (1,)) if fits else None


def parts(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return views of `flat` in the shapes of the tensors."""
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def scale_(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    """Multiply the tensors by `factor` in place.

    A factor on the device causes no host sync, unless FSDP has offloaded a tensor.
    """
    for device in {tensor.device for tensor in tensors}:
        here: Any = factor.reshape(()).to(device) if isinstance(factor, Tensor) else factor
        torch._foreach_mul_([tensor for tensor in tensors if tensor.device == device], here)

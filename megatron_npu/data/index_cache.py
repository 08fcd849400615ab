"""Write a dataset's cached indices whole, and check them before they are trusted.

Megatron loads whatever it finds in the cache. A file that a killed run left half-written, or one
for a corpus that has since been replaced, would give wrong samples or an obscure error.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

from megatron_npu import compat
from megatron_npu.data.node_builders import is_builder
from megatron_npu.errors import DataError
from megatron_npu.files import atomic_write
from megatron_npu.patching import ModuleOverlay

if TYPE_CHECKING:
    from megatron.core.datasets.blended_dataset import BlendedDataset
    from megatron.core.datasets.gpt_dataset import GPTDataset
    from megatron.core.datasets.megatron_dataset import MegatronDataset


Indices = tuple[Any, ...]
_SPOT_CHECKS = 256


def save(path: str | os.PathLike[str], array: NDArray[Any], **kwargs: Any) -> None:
    """Save an array as `numpy.save` does, but so that the file appears whole or not at all."""
    with atomic_write(Path(path)) as file:
        numpy.save(file, array, **kwargs)


# What Megatron's dataset modules get in the place of `numpy`.
NUMPY = ModuleOverlay(numpy, save=save)


def refuse_an_empty_part(dataset: MegatronDataset, unit: str, total: int) -> None:
    """Refuse a part of --split whose share rounds to nothing."""
    if not len(dataset.indices):
        raise DataError(
            f"--split {dataset.config.split} leaves the part {dataset.index_split.name} none of "
            f"the {total} {unit} of {dataset.dataset_path}. Give it more, as with --split "
            "80,10,10, or do without evaluation: --split 100,0,0 --eval-iters 0."
        )


def build_gpt_indices(original: Callable[[Any], Indices], self: GPTDataset) -> Indices:
    """Have Megatron's `original` build or load a GPTDataset's indices, and check them."""
    if self.num_samples is not None:  # even for 0, Megatron would count its epochs forever
        refuse_an_empty_part(self, "documents", len(self.dataset))
    folder = self.config.path_to_cache
    if folder is None and not self.config.mock:
        folder = Path(self.dataset.path_prefix, "cache", f"{type(self).__name__}_indices")
    return _checked(original, self, folder, _faults_of_gpt)


def build_blend_indices(original: Callable[[Any], Indices], self: BlendedDataset) -> Indices:
    """Have Megatron's `original` build or load a blend's indices, and check them."""
    return _checked(original, self, self.config.path_to_cache, _faults_of_blend)


def _checked(
    build: Callable[[Any], Indices],
    dataset: GPTDataset | BlendedDataset,
    folder: str | Path | None,
    faults: Callable[..., dict[str, Any]],
) -> Indices:
    """Check the cached files, call `build`, and refuse its indices if `faults` finds one."""
    if compat.newer_attribute(dataset.config, "fast_cache_load"):  # asks for no look at the disk
        return build(dataset)
    files = f"{dataset.unique_description_hash}-*"

    def refuse(problem: str) -> NoReturn:
        remedy = f"Delete {Path(folder, files)} to have them built anew." if folder else ""
        raise DataError(f"The dataset's indices are damaged or out of date: {problem}. {remedy}")

    if is_builder() and folder:
        for path in Path(folder).glob(f"{files}.npy"):
            try:
                open_memmap(path, "r")  # Megatron would unpickle whatever is no array
            except (ValueError, EOFError, SyntaxError) as error:
                refuse(f"{path} is truncated or no array ({error})")
    indices = build(dataset)
    if is_builder() and indices[0] is not None and len(indices[0]):
        for problem, is_found in faults(dataset, *indices).items():
            if is_found:
                refuse(problem)
    return indices


def _faults_of_gpt(
    dataset: GPTDataset, documents: NDArray[Any], samples: NDArray[Any], shuffle: NDArray[Any]
) -> dict[str, Any]:
    """Say, for each way in which a GPTDataset's indices can be wrong, whether these are."""
    epochs, count = len(documents) // len(dataset.indices), len(samples) - 1
    tokens = epochs * _total(dataset.dataset.sequence_lengths[dataset.indices])
    whole = (tokens - dataset.config.add_extra_token_to_sequence) // dataset.config.sequence_length
    positions = samples[:, 0]
    return {
        "sample_index has a negative position": samples.min() < 0,
        "sample_index is out of order": (positions[1:] < positions[:-1]).any(),
        "sample_index points past the last document": positions[-1] >= len(documents),
        "document_index lists other documents than the data's": (
            _total(documents) != epochs * _total(dataset.indices)
        ),
        "sample_index is for another number of tokens": count not in (whole, whole + 1),
        "sample_index is for other documents": _has_a_wrong_length(dataset, documents, samples),
        "shuffle_index is no permutation": _total(shuffle) != count * (count - 1) // 2 % 2**64,
    }


def _has_a_wrong_length(
    dataset: GPTDataset, documents: NDArray[Any], samples: NDArray[Any]
) -> bool:
    """Spot-check the samples' lengths, except for the last one's, which may be partial."""
    for row in range(0, len(samples) - 2, len(samples) // _SPOT_CHECKS + 1):
        (first, start), (last, end) = samples[row : row + 2].tolist()
        spanned = dataset.dataset.sequence_lengths.take(documents[first:last], mode="clip")
        if _total(spanned) - start + end != dataset.config.sequence_length:
            return True
    return False


def _faults_of_blend(
    blend: BlendedDataset, members: NDArray[Any], samples: NDArray[Any]
) -> dict[str, Any]:
    if members.min() < 0 or members.max() >= len(blend.datasets):
        return {"dataset_index names a dataset that is not in the blend": True}
    # Each member's samples are taken in order.
    expected = sum(n * (n - 1) // 2 for n in numpy.bincount(members).tolist()) % 2**64
    return {"dataset_sample_index does not match dataset_index": _total(samples) != expected}


def _total(array: NDArray[Any]) -> int:
    return int(array.sum(dtype=numpy.uint64))

"""The cached indices of a dataset are written whole, and checked before they are trusted."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy
from numpy.lib.format import open_memmap

from megatron_npu.core.datasets.blended_megatron_dataset_builder import is_builder
from megatron_npu.errors import DataError
from megatron_npu.files import atomic_write
from megatron_npu.patching import ModuleOverlay, Patcher

Indices = tuple[Any, ...]
_SPOT_CHECKS = 256


def save(path: str | os.PathLike[str], array: Any, **kwargs: Any) -> None:
    with atomic_write(Path(path)) as file:
        numpy.save(file, array, **kwargs)


def build_gpt_indices(original: Callable[[Any], Indices], self: Any) -> Indices:
    folder = self.config.path_to_cache
    if folder is None and not self.config.mock:
        folder = Path(self.dataset.path_prefix, "cache", f"{type(self).__name__}_indices")
    return _checked(original, self, folder, _faults_of_gpt)


def build_blend_indices(original: Callable[[Any], Indices], self: Any) -> Indices:
    return _checked(original, self, self.config.path_to_cache, _faults_of_blend)


def _checked(
    build: Callable[[Any], Indices],
    dataset: Any,
    folder: Any,
    faults: Callable[..., dict[str, Any]],
) -> Indices:
    if getattr(dataset.config, "fast_cache_load", False):  # the user asks for no look at the disk
        return build(dataset)
    files = f"{dataset.unique_description_hash}-*"

    def refuse(problem: str) -> NoReturn:
        remedy = f"Delete {Path(folder, files)} to have them built anew." if folder else ""
        raise DataError(f"The dataset's indices are damaged or out of date: {problem}. {remedy}")

    if is_builder():
        for path in Path(folder).glob(f"{files}.npy") if folder else ():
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


def _faults_of_gpt(dataset: Any, documents: Any, samples: Any, shuffle: Any) -> dict[str, Any]:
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


def _has_a_wrong_length(dataset: Any, documents: Any, samples: Any) -> bool:
    """Among some of the samples, not counting the last, which may be partial."""
    for row in range(0, len(samples) - 2, len(samples) // _SPOT_CHECKS + 1):
        (first, start), (last, end) = samples[row : row + 2].tolist()
        spanned = dataset.dataset.sequence_lengths.take(documents[first:last], mode="clip")
        if _total(spanned) - start + end != dataset.config.sequence_length:
            return True
    return False


def _faults_of_blend(blend: Any, members: Any, samples: Any) -> dict[str, Any]:
    if members.min() < 0 or members.max() >= len(blend.datasets):
        return {"dataset_index names a dataset that is not in the blend": True}
    # Each member's samples are taken in order.
    expected = sum(n * (n - 1) // 2 for n in numpy.bincount(members).tolist()) % 2**64
    return {"dataset_sample_index does not match dataset_index": _total(samples) != expected}


def _total(array: Any) -> int:
    return int(array.sum(dtype=numpy.uint64))


def patch(patcher: Patcher) -> None:
    package, why = "megatron.core.datasets", "A damaged or stale cache of indices is named"
    patcher.wrap(
        f"{package}.gpt_dataset.GPTDataset._build_document_sample_shuffle_indices",
        build_gpt_indices,
        why=why,
    )
    patcher.wrap(
        f"{package}.blended_dataset.BlendedDataset._build_indices", build_blend_indices, why=why
    )
    for module in ("gpt_dataset", "blended_dataset"):
        patcher.replace(
            f"{package}.{module}.numpy",
            ModuleOverlay(numpy, save=save),
            why="A run that is killed, or a second writer, leaves no half-written index",
        )

"""A dataset of conversations, one or several to a sample, whose prompts have no loss."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Any

import numpy
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.megatron_dataset import MegatronDataset
from numpy.typing import NDArray
from torch import Tensor

from megatron_npu.data.chat import IGNORED, prefix_of
from megatron_npu.data.collation import PACKED
from megatron_npu.data.index_cache import refuse_an_empty_part
from megatron_npu.data.packing import Packs
from megatron_npu.errors import DataError, UnsupportedError
from megatron_npu.log import notice
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig


class Conversations:
    """The preprocessed token ids and their labels, which are the same ids or IGNORED, unshifted."""

    def __init__(self, prefix: str, mmap: bool) -> None:
        paths = [prefix_of(prefix, field) for field in ("input_ids", "labels")]
        if missing := [f"{path}.idx" for path in paths if not os.path.isfile(f"{path}.idx")]:
            raise DataError(
                f"There is no {missing[0]}. Give --data-path the --output-prefix of "
                "`megatron-npu preprocess --is-instruction-dataset`."
            )
        self.ids, self.labels = (IndexedDataset(path, mmap=mmap) for path in paths)
        if not numpy.array_equal(self.ids.sequence_lengths, self.labels.sequence_lengths):
            raise DataError(f"{paths[1]} is not for {paths[0]}. Preprocess the data again.")
        marks = prefix_of(prefix, "attention_mask")  # in which MindSpeed numbers what it has packed
        is_packed = (
            os.path.isfile(f"{marks}.idx") and IndexedDataset(marks, mmap=False)[0].max() > 1
        )
        if is_packed and options.value(options.parsed_arguments(), "pack"):
            raise DataError(
                f"{prefix} was packed by MindSpeed, and its conversations would see each other "
                "here. Give --data-path the raw file."
            )


class InstructionDataset(MegatronDataset):
    """Serves whole epochs of conversations, each in its own order. The data loader pads them."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.num_samples:
            refuse_an_empty_part(self, "conversations", len(self.dataset.ids))
        flags, usable = options.parsed_arguments(), self._with_a_target()
        random = numpy.random.RandomState(self.config.random_seed)
        shuffled = numpy.asarray if options.value(flags, "no_shuffle") else random.permutation
        self._packs = None
        if options.value(flags, "pack") and len(usable):
            self._packs = self._packed(shuffled(usable), gap_after_each(flags))
            usable = numpy.arange(len(self._packs))
        size = len(usable)
        if options.value(flags, "padded_samples") and self.index_split.name == "train":
            size += -size % flags.global_batch_size
        epochs = math.ceil((self.num_samples or 1) / size) if size else 1
        orders = [numpy.resize(shuffled(usable), size) for _ in range(epochs)]
        self._order = numpy.concatenate(orders)

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: GPTDatasetConfig) -> Conversations:
        return Conversations(dataset_path, config.mmap_bin_files)

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: Conversations) -> int:
        return len(low_level_dataset.ids)

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, idx: int) -> dict[str, Any]:
        number = int(self._order[idx])
        if self._packs is None:
            return self._conversation(number)
        return {PACKED: [self._conversation(row) for row in self._packs[number]]}

    def _conversation(self, row: int) -> dict[str, Tensor]:
        ids, labels = (self._cut(field, row) for field in (self.dataset.ids, self.dataset.labels))
        return {"tokens": ids[:-1], "labels": labels[1:]}

    def _packed(self, rows: NDArray[Any], gap: int) -> Packs:
        limit = self.config.sequence_length
        lengths = numpy.minimum(self.dataset.ids.sequence_lengths[rows] - 1, limit)
        packs = Packs(rows, numpy.minimum(lengths + gap, limit), limit)
        padding = 1 - lengths.sum(dtype=numpy.int64) / (len(packs) * limit)
        notice(
            f"The {len(rows)} conversations of {self.dataset_path} ({self.index_split.name}) fill "
            f"{len(packs)} sequences of {limit} tokens, with {padding:.1%} of padding."
        )
        return packs

    def _cut(self, field: IndexedDataset, row: int) -> Tensor:
        return torch.from_numpy(field[row][: self.config.sequence_length + 1].astype(numpy.int64))

    def _with_a_target(self) -> NDArray[Any]:
        """Return the conversations that still have an answer after they are cut to the length."""
        limit, name = self.config.sequence_length, f"{self.dataset_path} ({self.index_split.name})"
        cut = self.indices[self.dataset.ids.sequence_lengths[self.indices] > limit + 1].tolist()
        empty = [row for row in cut if (self._cut(self.dataset.labels, row)[1:] == IGNORED).all()]
        if len(empty) == len(self.indices) and self.num_samples:
            raise DataError(
                f"{name} has no conversation with an answer within {limit} tokens. Raise "
                "--seq-length, or give this part more of --split."
            )
        if cut:
            notice(
                f"{len(cut)} of the {len(self.indices)} conversations of {name} are cut to {limit} "
                f"tokens. {len(empty)} of them then have no answer, and are left out."
            )
        return numpy.setdiff1d(self.indices, empty).astype(self.indices.dtype)


def gap_after_each(flags: object) -> int:
    """The padding after a packed conversation, into which multi-token prediction looks ahead."""
    return options.get(flags, "mtp_num_layers") or 0


def refuse_too_few(training_set: Any, needed: int | None) -> None:
    """Megatron gives a blend without weights one epoch, after which the run would crash."""
    is_cyclic = options.get(options.parsed_arguments(), "dataloader_type") == "cyclic"
    if training_set is not None and len(training_set) < (needed or 0) and not is_cyclic:
        raise DataError(
            f"This blend has {len(training_set)} samples, and the run needs {needed}. To repeat "
            "it, give each path a weight, or pass --dataloader-type cyclic."
        )


def dataset_class(asked_for: type) -> type:
    """Return the class to build where a script asks for one, under `--is-instruction-dataset`."""
    flags = options.parsed_arguments()
    if (
        asked_for is not GPTDataset
        or flags is None
        or not options.value(flags, "is_instruction_dataset")
    ):
        return asked_for
    if flags.variable_seq_lengths and flags.tensor_model_parallel_size > 1:
        raise UnsupportedError(
            "NVIDIA's script sends the tensor ranks batches of --seq-length. Leave "
            "--variable-seq-lengths out, or run megatron_npu.pretrain_gpt."
        )
    return InstructionDataset

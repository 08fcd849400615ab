"""Conversations whose prompts take no part in the loss, one to a sample."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.megatron_dataset import MegatronDataset
from torch import Tensor

from megatron_npu.data.chat import IGNORED, prefix_of
from megatron_npu.errors import DataError, UnsupportedError
from megatron_npu.log import notice
from megatron_npu.patching import Patcher
from megatron_npu.settings import options


class Conversations:
    """Token ids and their labels, which are the same ids or IGNORED, and are not shifted."""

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


class InstructionDataset(MegatronDataset):
    """Whole epochs, each in an order of its own. The data loader pads the samples."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        usable = self._with_a_target()
        epochs = math.ceil((self.num_samples or 1) / len(usable)) if len(usable) else 1
        random = numpy.random.RandomState(self.config.random_seed)
        self._order = numpy.concatenate([random.permutation(usable) for _ in range(epochs)])

    @staticmethod
    def build_low_level_dataset(dataset_path: str, config: Any) -> Conversations:
        return Conversations(dataset_path, config.mmap_bin_files)

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: Conversations) -> int:
        return len(low_level_dataset.ids)

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, idx: int) -> dict[str, Tensor]:
        row = int(self._order[idx])
        ids, labels = (self._cut(field, row) for field in (self.dataset.ids, self.dataset.labels))
        return {"tokens": ids[:-1], "labels": labels[1:]}

    def _cut(self, field: Any, row: int) -> Tensor:
        return torch.from_numpy(field[row][: self.config.sequence_length + 1].astype(numpy.int64))

    def _with_a_target(self) -> Any:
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


def builder_init(
    original: Callable[..., None], self: Any, cls: Any, *args: Any, **kwargs: Any
) -> None:
    flags = options.parsed_arguments()
    if cls is GPTDataset and flags is not None and options.value(flags, "is_instruction_dataset"):
        if flags.variable_seq_lengths and flags.tensor_model_parallel_size > 1:
            raise UnsupportedError(
                "NVIDIA's script sends the tensor ranks batches of --seq-length. Leave "
                "--variable-seq-lengths out, or run megatron_npu.pretrain_gpt."
            )
        cls = InstructionDataset
    original(self, cls, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.datasets.blended_megatron_dataset_builder."
        "BlendedMegatronDatasetBuilder.__init__",
        builder_init,
        why="--is-instruction-dataset works in a script that asks for a GPTDataset",
    )

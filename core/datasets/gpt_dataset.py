"""GPT's dataset, whose cached indices are written whole and checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron.core.datasets import gpt_dataset

from megatron_npu.data import index_cache, node_builders
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.datasets.gpt_dataset import GPTDataset


def dataset_init(
    original: Callable[..., None], self: GPTDataset, *args: Any, **kwargs: Any
) -> None:
    """Build the dataset, and train on the end of text even if our tokenizer pads with it."""
    original(self, *args, **kwargs)
    is_ours = options.value(options.parsed_arguments(), "tokenizer_name_or_path")
    if is_ours and self._pad_token_id == self.config.tokenizer.eod:
        self._pad_token_id = gpt_dataset._PAD_TOKEN_ID


def patch(patcher: Patcher) -> None:
    module = "megatron.core.datasets.gpt_dataset"
    patcher.wrap(
        f"{module}.GPTDataset._build_document_sample_shuffle_indices",
        index_cache.build_gpt_indices,
        why="A damaged or stale cache of indices is named",
    )
    patcher.replace(
        f"{module}.numpy",
        index_cache.NUMPY,
        why="A run that is killed, or a second writer, leaves no half-written index",
    )
    patcher.replace(
        f"{module}.torch",
        node_builders.TORCH,
        why="--no-shared-storage builds the indices once per node",
    )
    patcher.wrap(
        f"{module}.GPTDataset.__init__",
        dataset_init,
        why="Each end of document would be taken for padding, and replaced by token 0",
        releases=Releases(since="0.15", before="0.16"),
    )

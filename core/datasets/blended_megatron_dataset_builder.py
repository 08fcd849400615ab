"""The builder of datasets, which also builds conversations, and can build on each node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron.core.datasets.gpt_dataset import GPTDataset

from megatron_npu.data import instruction_dataset, node_builders, raw_corpus
from megatron_npu.features import documents, micro_batch
from megatron_npu.patching import Patcher
from megatron_npu.settings.options import parsed_arguments

if TYPE_CHECKING:
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )


def builder_init(
    original: Callable[..., None],
    self: BlendedMegatronDatasetBuilder,
    cls: type,
    sizes: list[int | None],
    is_built_on_rank: Callable[[], bool],
    config: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Set the builder up: for conversations, and on every rank, if the run needs that."""
    cls = instruction_dataset.dataset_class(cls)
    if issubclass(cls, instruction_dataset.InstructionDataset):
        raw_corpus.tokenize_conversations(parsed_arguments(), config)
    elif issubclass(cls, GPTDataset):
        documents.replace_the_dense_mask(config)
    if issubclass(cls, GPTDataset | instruction_dataset.InstructionDataset):
        is_built_on_rank = micro_batch.ranks_that_build(is_built_on_rank)
    original(self, cls, sizes, is_built_on_rank, config, *args, **kwargs)


def build(original: Callable[[Any], Any], self: BlendedMegatronDatasetBuilder) -> Any:
    """Build all the splits, with one builder on each node if storage is not shared."""
    with node_builders.one_builder_per_node(self.is_built_on_rank):
        datasets = original(self)
    if issubclass(self.cls, instruction_dataset.InstructionDataset):
        instruction_dataset.refuse_too_few(datasets[0], self.sizes[0])
    return datasets


def build_generic_dataset(
    original: Callable[..., Any],
    cls: type,
    is_built_on_rank: Callable[[], bool],
    synchronize_ranks: bool,
    *args: Any,
) -> Any:
    """Do the same for one dataset, which hosts build without calling `build`."""
    construct = functools.partial(original, cls, is_built_on_rank, synchronize_ranks, *args)
    if not synchronize_ranks:  # the other ranks may not be here
        return construct()
    with node_builders.one_builder_per_node(is_built_on_rank):
        return construct()


def patch(patcher: Patcher) -> None:
    module = "megatron.core.datasets.blended_megatron_dataset_builder"
    builder = f"{module}.BlendedMegatronDatasetBuilder"
    patcher.wrap(
        f"{builder}.__init__",
        builder_init,
        why="--is-instruction-dataset works in a script that asks for a GPTDataset",
    )
    why = "--no-shared-storage builds the indices once per node"
    patcher.wrap(f"{builder}.build", build, why=why)
    patcher.wrap(f"{builder}.build_generic_dataset", build_generic_dataset, why=why)
    patcher.replace(f"{module}.torch", node_builders.TORCH, why=why)

"""Mirrors megatron.core.datasets."""

from megatron_npu.core.datasets import blended_megatron_dataset_builder, gpt_dataset, utils
from megatron_npu.data import index_cache, instruction_dataset
from megatron_npu.patching import Patcher


def patch_datasets(patcher: Patcher) -> None:
    utils.patch(patcher)
    blended_megatron_dataset_builder.patch(patcher)
    index_cache.patch(patcher)
    gpt_dataset.patch(patcher)
    instruction_dataset.patch(patcher)

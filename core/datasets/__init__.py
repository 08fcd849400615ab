"""Mirrors megatron.core.datasets."""

from megatron_npu.core.datasets import (
    blended_dataset,
    blended_megatron_dataset_builder,
    gpt_dataset,
    indexed_dataset,
    masked_dataset,
    utils,
)
from megatron_npu.patching import Patcher


def patch_datasets(patcher: Patcher) -> None:
    """Patch how the datasets' indices are built and cached."""
    utils.patch(patcher)
    blended_megatron_dataset_builder.patch(patcher)
    blended_dataset.patch(patcher)
    indexed_dataset.patch(patcher)
    gpt_dataset.patch(patcher)
    masked_dataset.patch(patcher)

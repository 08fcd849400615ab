"""The blend of several datasets, whose cached indices are written whole and checked."""

from megatron_npu.data import index_cache, node_builders
from megatron_npu.patching import Patcher


def patch(patcher: Patcher) -> None:
    module = "megatron.core.datasets.blended_dataset"
    patcher.wrap(
        f"{module}.BlendedDataset._build_indices",
        index_cache.build_blend_indices,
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

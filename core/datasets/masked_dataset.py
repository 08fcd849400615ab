"""The datasets of BERT and T5, whose indices can be built on each node."""

from megatron_npu.data import node_builders
from megatron_npu.patching import Patcher


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.datasets.masked_dataset.torch",
        node_builders.TORCH,
        why="--no-shared-storage builds the indices once per node",
    )

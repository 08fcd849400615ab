"""Gradient clipping, with no host sync beside the one that reads the norm."""

from megatron_npu.ops.transfer import TORCH_WITHOUT_BLOCKING
from megatron_npu.patching import Patcher


def patch(patcher: Patcher) -> None:
    patcher.rebind(
        "megatron.core.optimizer.clip_grads.torch",
        TORCH_WITHOUT_BLOCKING,
        why="Older releases copy a flag to the device with two host syncs in each step",
    )

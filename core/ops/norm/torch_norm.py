"""The norm that local layers use where apex is missing."""

from megatron_npu import compat
from megatron_npu.layers.norms import Norm
from megatron_npu.patching import Patcher


def patch(patcher: Patcher) -> None:
    module = compat.installed_path("megatron.core.ops.norm.torch_norm")
    patcher.replace(
        f"{module}.WrappedTorchNorm",
        Norm,
        why="Fused LayerNorm and RMSNorm that allow sequence parallelism",
    )

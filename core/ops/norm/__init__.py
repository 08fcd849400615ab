"""Mirrors megatron.core.ops.norm, which was spread over fusions/ and transformer/ before 0.21."""

from typing import Any

from megatron_npu.core.ops.norm.torch_norm import Norm
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.stubs.layer_norm import FastLayerNormFN, FusedLayerNormAffineFunction


def layer_norm(self: Any, *args: Any, **kwargs: Any) -> type:
    return Norm


def patch_norms(patcher: Patcher) -> None:
    moved = patcher.release in Releases(since="0.21")
    patcher.replace(
        f"megatron.core.{'ops.norm' if moved else 'transformer'}.torch_norm.WrappedTorchNorm",
        Norm,
        why="Fused LayerNorm and RMSNorm that allow sequence parallelism",
    )
    patcher.replace(
        "megatron.core.models.backends.LocalSpecProvider.layer_norm",
        layer_norm,
        why="Local layers take the norm that the config names, with or without apex",
        releases=Releases(since="0.13"),
    )
    patcher.add(
        f"megatron.core.{'ops.norm' if moved else 'fusions'}.fused_layer_norm",
        {
            "FusedLayerNormAffineFunction": FusedLayerNormAffineFunction,
            "FastLayerNormFN": FastLayerNormFN,
            "HAVE_FUSED_LAYER_NORM": True,
            "HAVE_PERSIST_LAYER_NORM": True,
        },
        why="FusedLayerNorm computes without apex",
    )

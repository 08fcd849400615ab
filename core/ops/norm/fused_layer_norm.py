"""Megatron's FusedLayerNorm, on stand-ins for apex's kernels."""

from megatron_npu import compat
from megatron_npu.patching import Patcher
from megatron_npu.stubs.layer_norm import FastLayerNormFN, FusedLayerNormAffineFunction


def patch(patcher: Patcher) -> None:
    patcher.supply(
        compat.installed_path("megatron.core.ops.norm.fused_layer_norm"),
        {
            "FusedLayerNormAffineFunction": FusedLayerNormAffineFunction,
            "FastLayerNormFN": FastLayerNormFN,
            "HAVE_FUSED_LAYER_NORM": True,
            "HAVE_PERSIST_LAYER_NORM": True,
        },
        why="FusedLayerNorm computes without apex",
    )

"""Legacy's LayerNorm, on stand-ins for apex's kernels."""

import importlib

from megatron_npu.patching import ModuleOverlay, Patcher
from megatron_npu.stubs.layer_norm import FastLayerNormFN, FusedLayerNormAffineFunction


def patch(patcher: Patcher) -> None:
    patcher.supply(
        "megatron.legacy.model.fused_layer_norm",
        {
            "fused_layer_norm_affine": FusedLayerNormAffineFunction.forward,
            "FastLayerNormFN": FastLayerNormFN,
            # It imports apex's extension, and never uses it.
            "importlib": ModuleOverlay(importlib, import_module=lambda name: None),
        },
        why="LayerNorm computes without apex",
    )

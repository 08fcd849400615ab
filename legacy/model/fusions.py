"""Legacy's norms, softmax and bias-GELU, on the core overlay's."""

import importlib
from typing import Any

from torch import Tensor

from megatron_npu.core.fusions import fused_bias_gelu, fused_softmax
from megatron_npu.core.ops.norm.torch_norm import Norm, normalize
from megatron_npu.patching import ModuleOverlay, Patcher
from megatron_npu.settings import options
from megatron_npu.stubs.layer_norm import FastLayerNormFN, FusedLayerNormAffineFunction


def get_norm(config: Any) -> Any:
    return Norm(config, config.hidden_size, config.layernorm_epsilon)


def rms_norm_forward(self: Any, x: Tensor) -> Tensor:
    """For the scripts that build this class themselves."""
    args = options.parsed_arguments()
    offset, fused = options.value(args, "add_rmsnorm_offset"), options.fuses(args, "rms_norm")
    return normalize(x, self.weight, None, self.eps, zero_centered=offset, fused=fused)


def patch(patcher: Patcher) -> None:
    package = "megatron.legacy.model"
    patcher.add(
        f"{package}.fused_layer_norm",
        {
            "fused_layer_norm_affine": FusedLayerNormAffineFunction.forward,
            "FastLayerNormFN": FastLayerNormFN,
            # It imports apex's extension, and never uses it.
            "importlib": ModuleOverlay(importlib, import_module=lambda name: None),
        },
        why="LayerNorm computes without apex",
    )
    why = "The core overlay's fused norms, with --add-rmsnorm-offset"
    patcher.replace(f"{package}.utils.get_norm", get_norm, why=why)
    patcher.replace(f"{package}.rms_norm.RMSNorm.forward", rms_norm_forward, why=why)
    fused_softmax.patch(patcher, f"{package}.fused_softmax")
    patcher.add(
        f"{package}.transformer",
        {"bias_gelu_impl": fused_bias_gelu.bias_gelu_impl},
        why="One GELU operator, where the uncompiled formula takes nine",
    )

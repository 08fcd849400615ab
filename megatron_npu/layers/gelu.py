"""Choose the form of an MLP's GELU.

On an NPU `F.gelu` silently computes the tanh approximation, so the exact form needs an operator of
ours.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F

from megatron_npu.ops.gelu import exact_gelu, geglu
from megatron_npu.settings import options
from megatron_npu.settings.fusions import has_altered_glu

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule, TransformerConfig


def gelu_of(config: TransformerConfig) -> Callable[..., Any]:
    """Return the exact GELU, or the tanh form if the config asks for it."""
    if config.gelu_tanh:
        return functools.partial(F.gelu, approximate="tanh")
    return functools.partial(exact_gelu, fused=options.fuses(config, "gelu"))


def use_exact_gelu(mlp: MegatronModule) -> None:
    """Replace `F.gelu` in an MLP, or in grouped experts, by the form that the config means."""
    # With bias_activation_fusion Megatron means the tanh form, and tests for F.gelu by identity.
    if mlp.config.activation_func is not F.gelu or mlp.config.bias_activation_fusion:
        return
    gelu = gelu_of(mlp.config)
    if mlp.activation_func is F.gelu:
        mlp.activation_func = gelu
    if mlp.config.gated_linear_unit:  # the gate reads the config, which other modules share
        mlp.config = copy.copy(mlp.config)
        mlp.config.activation_func = gelu


def geglu_in_one_step(mlp: MegatronModule) -> dict[str, Any]:
    """Return the attributes with which an MLP passes both halves to our GeGLU, if it may.

    Call this before `use_exact_gelu`.
    """
    config = mlp.config
    is_geglu = config.gated_linear_unit and config.activation_func is F.gelu
    is_plain = not (config.bias_activation_fusion or has_altered_glu(config))
    if not (is_geglu and is_plain and options.fuses(config, "gelu")):
        return {}
    ungated = copy.copy(config)
    ungated.gated_linear_unit = False
    return {"config": ungated, "activation_func": functools.partial(geglu, tanh=config.gelu_tanh)}

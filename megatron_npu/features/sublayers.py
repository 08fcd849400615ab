"""Options that change what follows a transformer layer's attention and MLP.

`post_norm` puts a norm on the output of each. `add_dense_bias` gives attention's output projection
a bias when no other linear layer has one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor, nn

from megatron_npu.layers.norms import Norm

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_layer import TransformerLayer


# For each norm's name in a layer's spec: the sublayer that it follows, and the attribute that adds
# that sublayer's output to the residual stream.
POST_NORMS = {
    "post_attn_norm": ("self_attention", "self_attn_bda"),
    "post_mlp_layernorm": ("mlp", "mlp_bda"),
}


@dataclass(frozen=True)
class _AfterNorm:
    """Stands in for `get_bias_dropout_add`, and computes x + dropout(norm(output) + bias)."""

    norm: nn.Module
    get_bias_dropout_add: Callable[..., Any]

    def __call__(self, *mode: Any) -> Callable[..., Tensor]:
        def bias_dropout_add(output_and_bias: Any, *rest: Any) -> Tensor:
            output, bias = output_and_bias
            return self.get_bias_dropout_add(*mode)((self.norm(output), bias), *rest)

        return bias_dropout_add


def add_dense_bias(layer: TransformerLayer) -> None:
    """Give attention's output projection the bias that the config asks for, and say who adds it."""
    config = layer.config
    projection = getattr(layer.self_attention, "linear_proj", None)
    if projection is None:
        return
    if config.add_dense_bias and projection.bias is None:
        projection.bias = nn.Parameter(torch.zeros_like(projection.weight[:, 0]))
        projection.bias.allreduce = True
        projection.bias.sequence_parallel = config.sequence_parallel
        projection.use_bias = projection.return_bias = projection.te_return_bias = True
    if not config.skip_bias_add:  # then the projection adds its bias, before any post-norm
        projection.skip_bias_add = projection.return_bias = projection.te_return_bias = False


def add_post_norms(layer: TransformerLayer) -> None:
    """Under `post_norm`, put a norm between each sublayer and its residual sum."""
    config = layer.config
    if not config.post_norm:
        return
    for name, (sublayer, residual_sum) in POST_NORMS.items():
        if not list(getattr(layer, sublayer).parameters()):  # the spec leaves this sublayer out
            continue
        norm = build_module(
            getattr(layer.submodules_config, name, Norm),
            config=config,
            hidden_size=config.hidden_size,
            eps=config.layernorm_epsilon,
        )
        layer.add_module(name, norm)
        setattr(layer, residual_sum, _AfterNorm(norm, getattr(layer, residual_sum)))

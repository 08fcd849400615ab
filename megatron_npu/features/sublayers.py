"""Options that change a transformer layer's attention, or what follows it and the MLP.

`post_norm` puts a norm on the output of each. `add_dense_bias` gives attention's output projection
a bias when no other linear layer has one. `mla_norm_epsilon` and `sliding_window_rotary_base` give
some norms, and some layers' RoPE, other constants than the rest of the model has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor, nn

from megatron_npu.errors import UnsupportedError
from megatron_npu.layers.norms import Norm
from megatron_npu.ops.cache import once_per_tensor

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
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


def set_mla_epsilon(layer: TransformerLayer) -> None:
    """Give MLA's norms their own epsilon. They are modules, or parts of the layers after them."""
    if (epsilon := layer.config.mla_norm_epsilon) is None:
        return
    for name in ("q_layernorm", "kv_layernorm", "linear_q_up_proj", "linear_kv_up_proj"):
        if hasattr(module := getattr(layer.self_attention, name, None), "eps"):
            vars(module)["eps"] = epsilon


def add_rope_for_windows(model: GPTModel) -> None:
    """Have the layers with a sliding window turn by other angles than the model computes."""
    if (base := model.config.sliding_window_rotary_base) is None:
        return
    if model.position_embedding_type != "rope" or model.config.multi_latent_attention:
        raise UnsupportedError("sliding_window_rotary_base needs plain RoPE, without MLA or YaRN.")
    stretch = model.rotary_pos_emb.seq_len_interpolation_factor or 1
    settings = base, stretch, model.config.rotary_interleaved
    for module in model.modules():
        if getattr(getattr(module, "core_attention", None), "window_size", None):
            hook = functools.partial(_with_other_angles, settings)
            module.register_forward_pre_hook(hook, with_kwargs=True)


def _with_other_angles(
    settings: tuple[Any, ...], attention: nn.Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    return args, kwargs | {"rotary_pos_emb": _other_angles(kwargs["rotary_pos_emb"], *settings)}


@once_per_tensor()
def _other_angles(angles: Tensor, base: float, stretch: float, interleaved: bool) -> Tensor:
    """The first channel turns by 1 for each position, so it tells which positions a rank has."""
    positions, width = (angles[..., :1] * stretch).round(), angles.shape[-1]
    speeds = 1 / base ** (torch.arange(0, width, 2, device=angles.device).float() / width)
    return positions * torch.stack([speeds, speeds], dim=int(interleaved)).flatten()

"""A layer's post-norms, and a bias on attention's output alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor, nn

from megatron_npu.core.ops.norm.torch_norm import Norm
from megatron_npu.patching import Patcher

# A slot of the layer's spec: the sublayer that its norm follows, and that sublayer's residual sum.
_POST_NORMS = {
    "post_attn_norm": ("self_attention", "self_attn_bda"),
    "post_mlp_layernorm": ("mlp", "mlp_bda"),
}


@dataclass(frozen=True)
class _AfterNorm:
    """Stands in for `get_bias_dropout_add`: x + dropout(norm(output) + bias)."""

    norm: nn.Module
    get_bias_dropout_add: Callable[..., Any]

    def __call__(self, *mode: Any) -> Callable[..., Tensor]:
        def bias_dropout_add(output_and_bias: Any, *rest: Any) -> Tensor:
            output, bias = output_and_bias
            return self.get_bias_dropout_add(*mode)((self.norm(output), bias), *rest)

        return bias_dropout_add


def submodules_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    vars(self).update({slot: kwargs.pop(slot) for slot in _POST_NORMS if slot in kwargs})
    original(self, *args, **kwargs)


def layer_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    config, submodules = self.config, self.submodules_config
    if (projection := getattr(self.self_attention, "linear_proj", None)) is not None:
        if config.add_dense_bias and projection.bias is None:
            projection.bias = nn.Parameter(torch.zeros_like(projection.weight[:, 0]))
            vars(projection.bias).update(allreduce=True, sequence_parallel=config.sequence_parallel)
            projection.use_bias = projection.return_bias = projection.te_return_bias = True
        if not config.skip_bias_add:
            projection.skip_bias_add = projection.return_bias = projection.te_return_bias = False
    for slot, (sublayer, residual) in _POST_NORMS.items():
        if config.post_norm and next(getattr(self, sublayer).parameters(), None) is not None:
            size = {"hidden_size": config.hidden_size, "eps": config.layernorm_epsilon}
            norm = build_module(getattr(submodules, slot, Norm), config=config, **size)
            self.add_module(slot, norm)
            setattr(self, residual, _AfterNorm(norm, getattr(self, residual)))


def patch(patcher: Patcher) -> None:
    module = "megatron.core.transformer.transformer_layer"
    why = "--post-norm and --add-dense-bias"
    patcher.wrap(f"{module}.TransformerLayerSubmodules.__init__", submodules_init, why=why)
    patcher.wrap(f"{module}.TransformerLayer.__init__", layer_init, why=why)

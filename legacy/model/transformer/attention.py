"""Legacy's attention classes, which are core's with legacy's constructors and parameter names."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor, nn

from megatron_npu.core.transformer.dot_product_attention import DotProductAttention
from megatron_npu.errors import UnsupportedError
from megatron_npu.features.alibi import alibi_slopes
from megatron_npu.ops.attention import FULL, Spec, attention
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


class CoreAttention(DotProductAttention):
    """Our dot-product attention, with ALiBi if the command line asks for it."""

    def __init__(
        self,
        layer_number: int,
        config: TransformerConfig,
        attn_mask_type: Any = AttnMaskType.padding,
        **rest: Any,
    ) -> None:
        kind = AttnMaskType[attn_mask_type.name]  # legacy has an enum of its own
        rest.setdefault("attention_type", "self")
        super().__init__(config, layer_number, kind, **rest)
        if getattr(options.parsed_arguments(), "position_embedding_type", None) == "alibi":
            self.use_alibi(alibi_slopes(config.num_attention_heads))

    def forward(  # type: ignore[override]
        self, query_layer: Tensor, key_layer: Tensor, value_layer: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Attend, with the legacy names for the operands."""
        return super().forward(query_layer, key_layer, value_layer, *args, **kwargs)


class FlashSelfAttention(nn.Module):
    """Fused attention over [batch, positions, heads, width], for scripts that call it directly."""

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        left = options.value(options.parsed_arguments(), "sliding_window")
        self._spec = Spec(scale=1.0, window=(left, 0) if causal else FULL)
        self.softmax_scale, self.dropout_p = softmax_scale, attention_dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scale = self.softmax_scale or q.shape[-1] ** -0.5
        dropout = self.dropout_p if self.training else 0.0
        spec = dataclasses.replace(self._spec, scale=scale, dropout=dropout)
        output = attention(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), spec)
        return output.transpose(0, 1)


class ParallelAttention(SelfAttention):
    """Core's self-attention, with its projections named `query_key_value` and `dense`."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attention_type: Any = None,
        attn_mask_type: Any = AttnMaskType.padding,
    ) -> None:
        if getattr(attention_type, "name", None) == "cross_attn":
            raise UnsupportedError("Legacy cross attention is not supported. Use core's T5Model.")
        # The projection comes last, as in legacy: initial values and optimizer state go by order.
        parts = SelfAttentionSubmodules(ColumnParallelLinear, CoreAttention, IdentityOp)
        super().__init__(config, parts, max(1, layer_number), AttnMaskType[attn_mask_type.name])
        self.query_key_value = self._modules.pop("linear_qkv")
        self.dense = RowParallelLinear(
            self.query_projection_size,
            config.hidden_size,
            config=config,
            init_method=config.output_layer_init_method,
            bias=config.add_bias_linear or config.add_dense_bias,
            input_is_parallel=True,
            skip_bias_add=config.skip_bias_add,
        )
        del self.linear_proj
        # Core's names for the two. Bypassing nn.Module keeps them from being saved twice.
        object.__setattr__(self, "linear_qkv", self.query_key_value)
        object.__setattr__(self, "linear_proj", self.dense)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        encoder_output: None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        return super().forward(hidden_states, attention_mask, **kwargs)

"""The one attention module, under both the local and the TE layer specs."""

import contextlib
import copy
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import (
    DotProductAttention as StockDotProductAttention,
)
from megatron.core.transformer.enums import AttnBackend
from torch import Tensor

from megatron_npu import options
from megatron_npu.core.transformer.attention_mask import Masking, read_mask
from megatron_npu.errors import UnsupportedError
from megatron_npu.ops import usage
from megatron_npu.ops.attention import attention
from megatron_npu.ops.masks import window_mask, with_causal
from megatron_npu.patching import Patcher


class DotProductAttention(StockDotProductAttention):
    """Fused attention, unless the config asks for Megatron's own or for what only that has."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(_as_stock_takes_it(config), *args, **kwargs)
        self.config = config
        # We apply the window ourselves: before 0.20 stock lets it replace the mask.
        self.window_size = getattr(self.scale_mask_softmax, "window_size", config.window_size)
        self.scale_mask_softmax.window_size = None
        unfused = config.attention_backend in (AttnBackend.unfused, AttnBackend.local)
        self.fused = options.fuses(config, "attention") and not unfused
        if self.fused and (feature := self._feature_without_kernel()):
            why = f"the fused attention has no {feature}"
            usage.fell_back("attention", why, "Megatron's, with its full scores")
            self.fused = False

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        if packed_seq_params is not None or attention_bias is not None:
            raise UnsupportedError(
                "Packed sequences and attention biases are not supported. Pad the batch, and "
                "separate documents with an attention mask."
            )
        queries, batch, heads, _ = query.shape
        mask_type = attn_mask_type or self.attn_mask_type
        causal, mask = self.masking(
            attention_mask, (batch, heads, queries, len(key)), "causal" in mask_type.name
        )
        if self.window_size is not None:
            outside = window_mask(queries, len(key), *self.window_size, query.device)[None, None]
            mask = outside if mask is None else mask | outside
        if not self.fused:
            if causal:
                mask = with_causal(mask, queries, len(key), query.device)
            return super().forward(query, key, value, mask)

        dropout = self.attention_dropout.p if self.training else 0.0
        # Without sequence parallelism the default generator is the same on every tensor rank.
        fork = dropout > 0 and not self.config.sequence_parallel
        # Query-key layer scaling divides before the softmax and multiplies inside it.
        scale = self.softmax_scale * (self.scale_mask_softmax.scale or 1)
        with tensor_parallel.get_cuda_rng_tracker().fork() if fork else contextlib.nullcontext():
            return attention(
                query, key, value, scale=scale, causal=causal, mask=mask, dropout=dropout
            )

    def masking(self, mask: Any, scores_shape: tuple[int, ...], causal: bool) -> Masking:
        # As in stock, a mask over queries and keys says it all: it may show a prefix whole.
        says_it_all = mask is not None and mask.shape[-2:] == scores_shape[2:]
        return read_mask(mask, scores_shape, causal=causal and not says_it_all, reader=self)

    def _feature_without_kernel(self) -> str | None:
        features = {
            "softmax offset": getattr(self, "softmax_offset", None),
            "logit softcapping": getattr(self, "softcap", None),
        }
        return next((name for name, setting in features.items() if setting is not None), None)


def _as_stock_takes_it(config: Any) -> Any:
    """Before 0.15 stock refuses a sliding window."""
    if config.window_size is not None and not hasattr(config, "window_attn_skip_freq"):
        config = copy.copy(config)
        config.window_size = None
    return config


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.transformer.dot_product_attention.DotProductAttention",
        DotProductAttention,
        why="Fused attention for local layers",
    )

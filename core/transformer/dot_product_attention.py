"""The one attention module, under both the local and the TE layer specs."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import (
    DotProductAttention as StockDotProductAttention,
)
from megatron.core.transformer.enums import AttnBackend
from torch import Tensor

from megatron_npu.core.parallel_state import tensor_parallel_group
from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.layers.attention_mask import Masking, Scores, read_mask
from megatron_npu.layers.context_parallel import ContextParallel
from megatron_npu.layers.packed_seq_params import is_packed, read_params, read_unpacked
from megatron_npu.ops import usage
from megatron_npu.ops.attention import FULL, Spec, attention
from megatron_npu.ops.packing import Packing, padding_rows
from megatron_npu.patching import Patcher
from megatron_npu.settings import options


class DotProductAttention(StockDotProductAttention):
    """Fused attention, unless the config asks for Megatron's own or for what only that has."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        *args: Any,
        k_channels: int | None = None,
        v_channels: int | None = None,
        **kwargs: Any,
    ) -> None:
        if softmax_scale is None and k_channels is not None:
            softmax_scale = k_channels**-0.5
        settings = layer_number, attn_mask_type, attention_type, attention_dropout, softmax_scale
        super().__init__(_as_stock_takes_it(config), *settings, cp_comm_type, *args, **kwargs)
        self.config, self.is_causal = config, "causal" in attn_mask_type.name
        # We apply the window ourselves: before 0.20 stock lets it replace the mask.
        self.window_size = getattr(self.scale_mask_softmax, "window_size", config.window_size)
        self.scale_mask_softmax.window_size = None
        self.slopes: tuple[float, ...] = ()

        unfused = config.attention_backend in (AttnBackend.unfused, AttnBackend.local)
        self.fused = options.fuses(config, "attention") and not unfused
        self.fuses_decoding = options.fuses(config, "decoding")
        self.stock_feature = self._feature_without_kernel()
        if self.fused and self.stock_feature:
            why = f"the fused attention has no {self.stock_feature}"
            usage.fell_back("attention", why, "Megatron's, with its full scores")
            self.fused = False

        self.context_parallel = None
        if config.context_parallel_size > 1:
            self._refuse_what_cannot_be_split()
            groups = next(iter(args), kwargs.get("pg_collection", kwargs.get("model_comm_pgs")))
            name = cp_comm_type or _comm_type_of_layer(config, self.layer_number)
            heads = self.num_attention_heads_per_partition
            self.context_parallel = ContextParallel(config, name, groups, heads)

    def use_alibi(self, slopes: tuple[float, ...]) -> None:
        """`slopes` are those of all tensor ranks' heads."""
        if not self.is_causal or self.stock_feature:
            raise UnsupportedError(
                f"ALiBi is not supported with {self.stock_feature or 'bidirectional layers'}. "
                "Use another position_embedding_type."
            )
        heads = self.num_attention_heads_per_partition
        self.slopes = slopes[tensor_parallel_group(self).rank() * heads :][:heads]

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
        if attention_bias is not None:
            raise UnsupportedError(
                "An attention_bias is not supported. For ALiBi, set position_embedding_type."
            )
        causal = "causal" in (attn_mask_type or self.attn_mask_type).name
        if is_packed(packed_seq_params):  # as in TE, the lengths take the place of a mask
            return self._packed(query, key, value, causal, packed_seq_params)

        queries, batch, heads, _ = query.shape
        # Over a cache Megatron asks for no mask, which is right for a single query only.
        is_cached = self.is_causal and len(key) > queries
        parallel = self.context_parallel
        if is_cached and parallel:
            raise UnsupportedError("Decoding from a cache needs context_parallel_size=1.")
        ranks, group = (parallel.group.size(), parallel.group) if parallel else (1, None)
        packing = read_unpacked(len(key) * ranks, ranks) if parallel else None
        scores = Scores(batch, heads, queries, len(key) * ranks, group)
        causal, mask = self.masking(attention_mask, scores, causal or is_cached)
        spec = self._spec(causal, mask, decoding=is_cached and self.fuses_decoding)
        return self._attend(query, key, value, spec, packing).flatten(2)

    def masking(self, mask: Any, scores: Scores, causal: bool) -> Masking:
        # As in stock, a mask over queries and keys says it all: it may show a prefix whole.
        says_it_all = mask is not None and scores.is_spanned_by(mask)
        return read_mask(mask, scores, causal=causal and not says_it_all, reader=self)

    def _packed(self, query: Tensor, key: Tensor, value: Tensor, causal: bool, params: Any) -> Any:
        q, k, v = (x.unsqueeze(1) if x.dim() == 3 else x for x in (query, key, value))
        if q.shape[1] != 1:
            raise OptionError(f"Packed input has a batch size of 1, not {q.shape[1]}.")
        parallel, spec = self.context_parallel, self._spec(causal)
        ranks, rank = (parallel.group.size(), parallel.group.rank()) if parallel else (1, 0)
        if getattr(params, "local_cp_size", None) not in (None, ranks):
            raise UnsupportedError("local_cp_size is not supported. Fix context_parallel_size.")
        queries, keys = read_params(params, len(q) * ranks, len(k) * ranks, ranks)
        if parallel and queries != keys:
            raise UnsupportedError("Context parallelism needs queries and keys packed alike.")

        # A causal query never sees the padding after its sequence.
        if parallel or not keys.is_padded or (queries == keys and spec.window[1] == 0):
            spec = spec if parallel else spec.packed(queries.lengths, keys.lengths)
            output = self._attend(q, k, v, spec, queries)
        else:
            output = _without_padding(q, k, v, spec, queries, keys, self._attend)
        if queries.is_padded:
            output = output.index_fill(0, padding_rows(queries, ranks, rank).index(q.device), 0)
        return output.flatten(1) if query.dim() == 3 else output.flatten(2)

    def _spec(self, causal: bool, mask: Tensor | None = None, decoding: bool = False) -> Spec:
        left, right = (None if reach == -1 else reach for reach in self.window_size or (-1, -1))
        return Spec(
            # Query-key layer scaling divides before the softmax and multiplies inside it.
            scale=self.softmax_scale * (self.scale_mask_softmax.scale or 1),
            window=(left, 0 if causal else right),
            mask=mask,
            slopes=self.slopes,
            dropout=self.attention_dropout.p if self.training else 0.0,
            fused=self.fused,
            decoding=decoding,
        )

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, spec: Spec, packing: Packing | None = None
    ) -> Tensor:
        beyond_stock = self.context_parallel or spec.slopes or spec.query_lengths
        if self.stock_feature or not (self.fused or beyond_stock):
            return self._stock(query, key, value, spec)
        # Without sequence parallelism the default generator is the same on every tensor rank.
        fork = spec.dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if fork else contextlib.nullcontext():
            if self.context_parallel and packing:
                return self.context_parallel.attend(query, key, value, spec, packing)
            return attention(query, key, value, spec)

    def _stock(self, query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
        heads, width = query.shape[2], value.shape[3]
        self.hidden_size_per_partition = heads * width  # MLA's values have a size of their own
        mask = spec.hidden(len(query), len(key), query.device)
        return super().forward(query, key, value, mask).unflatten(2, (heads, width))

    def _feature_without_kernel(self) -> str | None:
        features = {
            "softmax offset": getattr(self, "softmax_offset", None),
            "logit softcapping": getattr(self, "softcap", None),
        }
        return next((name for name, setting in features.items() if setting is not None), None)

    def _refuse_what_cannot_be_split(self) -> None:
        window = self._spec(self.is_causal).window
        found = {
            self.stock_feature: self.stock_feature,
            "cross attention": self.attention_type == "cross",
            "window that is not causal": window != FULL and window[1] != 0,
        }
        for feature in filter(found.get, found):
            raise UnsupportedError(
                f"Context parallelism has no {feature}. Set context_parallel_size to 1."
            )


def _without_padding(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spec: Spec,
    queries: Packing,
    keys: Packing,
    attend: Callable[..., Tensor],
) -> Tensor:
    # A sequence without queries is left out.
    kept = [n if wanted else 0 for n, wanted in zip(keys.tokens, queries.tokens, strict=True)]
    rows, columns = queries.rows([*map(range, queries.tokens)]), keys.rows([*map(range, kept)])
    lengths = zip(
        *(pair for pair in zip(queries.tokens, kept, strict=True) if pair[0]), strict=True
    )
    output = attend(rows.of(query), columns.of(key), columns.of(value), spec.packed(*lengths))
    return rows.put(output.new_zeros(len(query), *output.shape[1:]), output)


def _comm_type_of_layer(config: Any, layer_number: int) -> str | None:
    named = config.cp_comm_type
    return named[min(layer_number, len(named)) - 1] if isinstance(named, list) else named


def _as_stock_takes_it(config: Any) -> Any:
    """Stock refuses context parallelism, and before 0.15 a sliding window."""
    config = copy.copy(config)
    config.context_parallel_size = 1
    if not hasattr(config, "window_attn_skip_freq"):
        config.window_size = config.sliding_window = None
    return config


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.transformer.dot_product_attention.DotProductAttention",
        DotProductAttention,
        why="Fused, packed and context-parallel attention for local layers",
    )

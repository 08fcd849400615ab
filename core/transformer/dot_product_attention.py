"""The attention module under both the local and Transformer Engine's layer specs.

It adds the fused operator, packed input, context parallelism, sliding windows, ALiBi, sinks
and soft caps to Megatron's own.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import (
    DotProductAttention as UpstreamDotProductAttention,
)
from megatron.core.transformer.enums import AttnBackend
from torch import Tensor

from megatron_npu import compat
from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.layers.attention_mask import Masking, Scores, document_lengths, read_mask
from megatron_npu.layers.context_parallel import ContextParallel
from megatron_npu.layers.packed_seq_params import is_packed, read_params, read_unpacked
from megatron_npu.ops.attention import FULL, Spec, attention
from megatron_npu.ops.packing import Packing, padding_rows
from megatron_npu.patching import Patcher, overrides
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnMaskType

_WATCHING = ("qk_clip", "log_max_attention_logit")


class DotProductAttention(UpstreamDotProductAttention):
    """Fused attention, unless the config asks for Megatron's own."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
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
        super().__init__(_as_upstream_takes_it(config), *settings, cp_comm_type, *args, **kwargs)
        self.config, self.is_causal = config, "causal" in attn_mask_type.name
        # We apply the window ourselves: before 0.20 upstream lets it replace the mask.
        self.window_size = config.window_size
        if compat.local_attention_has_windows(config):  # which some layers may be without
            self.window_size = self.scale_mask_softmax.window_size
        self.scale_mask_softmax.window_size = None
        self.slopes: tuple[float, ...] = ()
        if compat.SINKS_ARE_LEFT_ON_THE_HOST and config.softmax_type != "vanilla":
            self._make_sinks()
        # For QK-clip, each head's largest since the last step. The name is Transformer Engine's.
        self.current_max_attn_logits: Tensor | None = None
        self._is_watched = any(options.get(config, name) for name in _WATCHING)

        unfused = config.attention_backend in (AttnBackend.unfused, AttnBackend.local)
        self.fused = options.fuses(config, "attention") and not unfused
        self.fuses_decoding = options.fuses(config, "decoding")

        self.context_parallel = None
        if config.context_parallel_size > 1:
            self._refuse_what_cannot_be_split()
            groups = compat.groups_of_attention(args, kwargs)
            name = cp_comm_type or _comm_type_of_layer(config, self.layer_number)
            heads = self.num_attention_heads_per_partition
            self.context_parallel = ContextParallel(config, name, groups, heads)

    def _make_sinks(self) -> None:
        """Put the sinks on the device, and initialise the learned ones as later releases do."""
        sinks = torch.zeros(
            self.num_attention_heads_per_partition,
            dtype=self.config.params_dtype,
            device=torch.cuda.current_device(),
        )
        is_learned = self.config.softmax_type == "learnable"
        if is_learned and self.config.perform_initialization:
            self.config.init_method(sinks)
        self.softmax_offset = torch.nn.Parameter(sinks) if is_learned else sinks

    def use_alibi(self, slopes: tuple[float, ...]) -> None:
        """Turn ALiBi on. `slopes` are those of the heads of all tensor-parallel ranks."""
        if not self.is_causal:
            raise UnsupportedError(
                "ALiBi is not supported with bidirectional layers. Use another "
                "position_embedding_type."
            )
        heads = self.num_attention_heads_per_partition
        first = compat.tensor_parallel_group(self).rank() * heads
        self.slopes = slopes[first : first + heads]

    @overrides()
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """Attend over [positions, batch, heads, width], or over packed [tokens, heads, width]."""
        if attention_bias is not None:
            raise UnsupportedError(
                "An attention_bias is not supported. For ALiBi, set position_embedding_type."
            )
        causal = "causal" in (attn_mask_type or self.attn_mask_type).name
        if is_packed(packed_seq_params):  # as in TE, the lengths take the place of a mask
            return self._packed(query, key, value, causal, packed_seq_params)

        if lengths := document_lengths(attention_mask):
            return self.by_document(query, key, value, lengths)

        queries, batch, heads, _ = query.shape
        # Over a cache Megatron asks for no mask, which is right for a single query only.
        is_cached = self.is_causal and len(key) > queries
        parallel = self.context_parallel
        if is_cached and parallel:
            raise UnsupportedError("Decoding from a cache needs context_parallel_size=1.")
        ranks, group = (parallel.group.size(), parallel.group) if parallel else (1, None)
        packing = read_unpacked(len(key) * ranks, ranks) if parallel else None
        scores = Scores(batch, heads, queries, len(key) * ranks, group)
        masking = self.masking(attention_mask, scores, causal or is_cached)
        spec = self._spec(*masking, decoding=is_cached and self.fuses_decoding)
        return self._attend(query, key, value, spec, packing).flatten(2)

    def masking(self, mask: Any, scores: Scores, causal: bool) -> Masking:
        """Decide what the layer hides, given the caller's mask and the layer's mask type."""
        # As upstream, a mask over queries and keys says it all: it may show a prefix whole.
        says_it_all = mask is not None and scores.is_spanned_by(mask)
        return read_mask(mask, scores, causal=causal and not says_it_all, reader=self)

    def by_document(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...]
    ) -> Tensor:
        """Attend causally within each document. `lengths` go through the samples in turn."""
        positions, batch = query.shape[:2]
        ranks = self.context_parallel.group.size() if self.context_parallel else 1
        spec, packing = self._spec(causal=True), read_unpacked(positions * ranks, ranks)
        if len(lengths) == batch:
            return self._attend(query, key, value, spec, packing).flatten(2)
        # The packed kernel takes one sample after the other.
        q, k, v = (x.transpose(0, 1).flatten(0, 1).unsqueeze(1) for x in (query, key, value))
        packing = Packing(packing.lengths * batch, packing.lengths * batch, lengths)
        spec = spec if ranks > 1 else spec.packed(lengths, lengths)
        output = self._attend(q, k, v, spec, packing)
        return output.reshape(batch, positions, -1).transpose(0, 1).contiguous()

    def _packed(
        self, query: Tensor, key: Tensor, value: Tensor, causal: bool, params: PackedSeqParams
    ) -> Tensor:
        """Attend within each sequence of a packed batch. The rows of padding come out as zero."""
        q, k, v = (x.unsqueeze(1) if x.dim() == 3 else x for x in (query, key, value))
        if q.shape[1] != 1:
            raise OptionError(f"Packed input has a batch size of 1, not {q.shape[1]}.")
        parallel, spec = self.context_parallel, self._spec(causal)
        ranks, rank = (parallel.group.size(), parallel.group.rank()) if parallel else (1, 0)
        if compat.newer_attribute(params, "local_cp_size") not in (None, ranks):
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
            is_padding = padding_rows(queries, ranks, rank).mask(len(output), q.device)
            output = output.masked_fill(is_padding[:, None, None, None], 0)
        return output.flatten(1) if query.dim() == 3 else output.flatten(2)

    def _spec(
        self,
        causal: bool,
        mask: Tensor | None = None,
        may_hide_all_keys: bool = True,
        decoding: bool = False,
    ) -> Spec:
        left, right = (None if reach == -1 else reach for reach in self.window_size or (-1, -1))
        return Spec(
            # Query-key layer scaling divides before the softmax and multiplies inside it.
            scale=self.softmax_scale * (self.scale_mask_softmax.scale or 1),
            window=(left, 0 if causal else right),
            mask=mask,
            may_hide_all_keys=may_hide_all_keys,
            slopes=self.slopes,
            sinks=compat.newer_attribute(self, "softmax_offset"),
            softcap=compat.newer_attribute(self, "softcap"),
            dropout=self.attention_dropout.p if self.training else 0.0,
            fused=self.fused,
            decoding=decoding,
            watch=self._note_logits if self._is_watched and self.training else None,
        )

    def _note_logits(self, largest: Tensor) -> None:
        earlier = self.current_max_attn_logits
        self.current_max_attn_logits = largest if earlier is None else largest.maximum(earlier)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, spec: Spec, packing: Packing | None = None
    ) -> Tensor:
        """Choose among Megatron's attention, the context-parallel one and our operator."""
        beyond_upstream = self.context_parallel or spec.slopes or spec.query_lengths or spec.watch
        if not (self.fused or beyond_upstream):
            return self._unfused(query, key, value, spec)
        # Without sequence parallelism the default generator is the same on every tensor rank.
        fork = spec.dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if fork else contextlib.nullcontext():
            if self.context_parallel and packing:
                return self.context_parallel.attend(query, key, value, spec, packing)
            return attention(query, key, value, spec)

    def _unfused(self, query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
        """Run Megatron's own attention, which builds the full scores."""
        heads, width = query.shape[2], value.shape[3]
        self.hidden_size_per_partition = heads * width  # MLA's values have a size of their own
        mask = spec.hidden(len(query), len(key), query.device)
        return super().forward(query, key, value, mask).unflatten(2, (heads, width))

    def _refuse_what_cannot_be_split(self) -> None:
        window = self._spec(self.is_causal).window
        if compat.newer_attribute(self, "softmax_offset") is not None:
            feature = "softmax offset"
        elif self.attention_type == "cross":
            feature = "cross attention"
        elif window != FULL and window[1] != 0:
            feature = "window that is not causal"
        else:
            return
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
    """Attend over the real tokens only, and put the results back into their padded rows."""
    # A sequence without queries is left out.
    kept = [n if wanted else 0 for n, wanted in zip(keys.tokens, queries.tokens, strict=True)]
    rows = queries.rows([range(count) for count in queries.tokens])
    columns = keys.rows([range(count) for count in kept])
    pairs = [pair for pair in zip(queries.tokens, kept, strict=True) if pair[0]]
    lengths = zip(*pairs, strict=True)
    output = attend(rows.of(query), columns.of(key), columns.of(value), spec.packed(*lengths))
    return rows.put(output.new_zeros(len(query), *output.shape[1:]), output)


def _comm_type_of_layer(config: TransformerConfig, layer_number: int) -> str | None:
    named = config.cp_comm_type
    return named[min(layer_number, len(named)) - 1] if isinstance(named, list) else named


def _as_upstream_takes_it(config: TransformerConfig) -> TransformerConfig:
    """Copy a config without what Megatron's own class refuses and ours computes.

    That is context parallelism, and on older releases a sliding window.
    """
    config = copy.copy(config)
    config.context_parallel_size = 1
    if not compat.local_attention_has_windows(config):
        config.window_size = config.sliding_window = None
    return config


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.transformer.dot_product_attention.DotProductAttention",
        DotProductAttention,
        why="Fused, packed and context-parallel attention for local layers",
    )

"""Multi-head latent attention (MLA), corrected for padded packing and for tensor parallelism."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_npu import compat
from megatron_npu.core.extensions import transformer_engine
from megatron_npu.errors import UnsupportedError
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.multi_latent_attention import MLASelfAttention


def get_query_key_value_tensors(
    original: Callable[..., Any],
    self: MLASelfAttention,
    hidden_states: Tensor,
    key_value_states: Tensor | None = None,
    position_ids: Tensor | None = None,
    packed_seq_params: PackedSeqParams | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Project the queries, keys and values, so that they and their gradients match one rank's."""
    if packed_seq_params is not None and compat.MLA_ROPE_IGNORES_PADDING:
        packed_seq_params = _with_padded_lengths(packed_seq_params, self.config)
    tensors = original(
        self, hidden_states, key_value_states, position_ids, packed_seq_params, *args, **kwargs
    )
    _share_rotary_key(self, key=tensors[1])
    return tensors


def _with_padded_lengths(params: PackedSeqParams, config: TransformerConfig) -> PackedSeqParams:
    """Put the padded lengths where RoPE reads them, so each sequence starts at position 0."""
    if config.context_parallel_size > 1:
        raise UnsupportedError(
            "MLA takes packed input under context parallelism from Megatron 0.14. Upgrade it, "
            "or pad the batch."
        )
    padded = {}
    for name in ("cu_seqlens_q", "cu_seqlens_kv"):
        if (ends := getattr(params, f"{name}_padded")) is not None:
            padded[name] = ends
    return dataclasses.replace(params, **padded)


def _share_rotary_key(attention: MLASelfAttention, key: Tensor) -> None:
    """Sum the rotary key's gradient over the tensor-parallel ranks, as all heads use that key."""
    config, group = attention.config, compat.tensor_parallel_group(attention)
    # Megatron takes that sum only where it gathers the key along the sequence.
    is_whole = getattr(compat.mla_key_down_projection(attention), "parallel_mode", "column") is None
    if key.requires_grad and group.size() > 1 and not (is_whole and config.sequence_parallel):
        key.register_hook(functools.partial(_add_other_ranks, config.qk_head_dim, group))


def _add_other_ranks(first_channel: int, group: ProcessGroup, grad: Tensor) -> Tensor:
    """All-reduce the gradient of the rotary channels, and give the whole sum to the first head."""
    summed = grad[..., first_channel:].sum(-2).contiguous()
    dist.all_reduce(summed, group=group)
    grad = grad.clone()
    grad[..., first_channel:] = 0
    grad[..., 0, first_channel:] = summed
    return grad


def patch(patcher: Patcher) -> None:
    module = "megatron.core.transformer.multi_latent_attention"
    patcher.supply(
        module,
        {"TELinear": transformer_engine.LAYERS["TELinear"]},
        if_used={
            **transformer_engine.LAYERS,
            "QuantizedTensor": transformer_engine.QuantizedTensor,
        },
        why="MLA tells layers and tensors apart by TE's classes",
        releases=Releases(since="0.14"),
    )
    patcher.wrap(
        f"{module}.MLASelfAttention.get_query_key_value_tensors",
        get_query_key_value_tensors,
        why="The rotary key's gradient sums all ranks' heads, and RoPE heeds a packing's padding",
    )

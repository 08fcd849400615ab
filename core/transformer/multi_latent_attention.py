"""Where Megatron's multi-head latent attention (MLA) would not compute what one rank does."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megatron_npu.core.parallel_state import tensor_parallel_group
from megatron_npu.errors import UnsupportedError
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def heed_padding(
    original: Callable[..., Any],
    self: Any,
    hidden_states: Any,
    key_value_states: Any = None,
    position_ids: Any = None,
    packed_seq_params: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (params := packed_seq_params) is not None:
        if self.config.context_parallel_size > 1:
            raise UnsupportedError(
                "MLA takes packed input under context parallelism from Megatron 0.14. Upgrade it, "
                "or pad the batch."
            )
        padded = {
            name: getattr(params, f"{name}_padded") for name in ("cu_seqlens_q", "cu_seqlens_kv")
        }
        params = dataclasses.replace(params, **{n: x for n, x in padded.items() if x is not None})
    return original(self, hidden_states, key_value_states, position_ids, params, *args, **kwargs)


def share_rotary_key(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """All heads use one rotary key, so its gradient is a sum over the tensor ranks."""
    tensors = original(self, *args, **kwargs)
    key, group = tensors[1], tensor_parallel_group(self)
    # Megatron takes that sum only where it gathers the key along the sequence.
    down = getattr(self, "linear_qkv_down_proj", None) or self.linear_kv_down_proj
    is_whole = getattr(down, "parallel_mode", "column") is None
    if key.requires_grad and group.size() > 1 and not (is_whole and self.config.sequence_parallel):
        key.register_hook(functools.partial(_add_other_ranks, self.config.qk_head_dim, group))
    return tensors


def _add_other_ranks(first_channel: int, group: Any, grad: Tensor) -> Tensor:
    summed = grad[..., first_channel:].sum(-2).contiguous()
    dist.all_reduce(summed, group=group)
    grad = grad.clone()
    grad[..., first_channel:] = 0
    grad[..., 0, first_channel:] = summed
    return grad


def patch(patcher: Patcher) -> None:
    target = (
        "megatron.core.transformer.multi_latent_attention.MLASelfAttention."
        "get_query_key_value_tensors"
    )
    patcher.wrap(
        target,
        heed_padding,
        why="MLA's RoPE ignores the padding between packed sequences",
        releases=Releases(before="0.14"),
    )
    patcher.wrap(
        target, share_rotary_key, why="The rotary key's gradient lacks other tensor ranks' heads"
    )

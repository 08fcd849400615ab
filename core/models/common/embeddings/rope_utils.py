"""RoPE on our operator in all its forms. Packed input is one sequence with angles of its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_npu.layers.packed_seq_params import read_packing
from megatron_npu.ops.cache import once_per_tensor
from megatron_npu.ops.packing import Packing, held_rows
from megatron_npu.ops.rotary import rotary
from megatron_npu.ops.rows import Rows
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings.fusions import fuses_rope

_LATER_PARAMETERS = (
    "cp_group",
    "mla_rotary_interleaved",
    "inverse",
    "mla_output_remove_interleaving",
    "max_seqlen",
)
# These read from the config that MLA's pairs of channels are to be set apart; later ones are told.
_INFERS_MLA = Releases(before="0.19")


def apply_rotary_pos_emb(
    release: str,
    original: Callable[..., Tensor],
    t: Tensor,
    freqs: Tensor,
    config: Any,
    cu_seqlens: Tensor | None = None,
    mscale: float = 1.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    given = dict(zip(_LATER_PARAMETERS, args, strict=False)) | kwargs
    x = t
    if cu_seqlens is not None:
        group = given.get("cp_group") or parallel_state.get_context_parallel_group()
        packing = read_packing(cu_seqlens, None, len(t) * group.size(), group.size())
        per_token = _has_a_row_per_token(release, len(freqs), packing, given.get("max_seqlen"))
        freqs = _packed_angles(freqs, packing, per_token, group.size(), group.rank())
        x = t.unsqueeze(1) if t.dim() == 3 else t

    is_special = given.get("inverse") or given.get("mla_output_remove_interleaving")
    if is_special or x.dim() != 4 or not fuses_rope(config):
        x = original(x, freqs, config, None, mscale, **given)
    else:
        pairs_apart = given.get("mla_rotary_interleaved", None if release in _INFERS_MLA else False)
        if config.multi_latent_attention if pairs_apart is None else pairs_apart:
            width = freqs.shape[-1]
            x = torch.cat([x[..., 0:width:2], x[..., 1:width:2], x[..., width:]], dim=-1)
        x = rotary(x, freqs, interleaved=config.rotary_interleaved, scale=mscale)
    return x if x.dim() == t.dim() else x.squeeze(1)


def _has_a_row_per_token(release: str, rows: int, packing: Packing, longest: Any) -> bool:
    """Since 0.15 the angles may be those of each token, as multimodal RoPE makes them."""
    if isinstance(longest, int):  # what follows the last sequence may have no angles
        return rows > longest and rows in (sum(packing.lengths), sum(packing.tokens))
    return release in Releases(since="0.15") and rows == sum(packing.lengths)


@once_per_tensor()
def _packed_angles(
    angles: Tensor, packing: Packing, per_token: bool, ranks: int, rank: int
) -> Tensor:
    if per_token:
        rows = held_rows(packing, ranks, rank)
    else:
        rows = Rows(span for _, span in packing.positions(ranks, rank))
    # Hosts may give no angles for padding.
    return angles.index_select(0, rows.index(angles.device).clamp(max=len(angles) - 1))


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.common.embeddings.rope_utils.apply_rotary_pos_emb",
        functools.partial(apply_rotary_pos_emb, patcher.release),
        why="Packed, scaled and MLA's RoPE are fused too, and no layer waits for the lengths",
    )

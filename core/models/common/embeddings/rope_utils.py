"""Apply RoPE with our operator, also to packed input, with a scale, and for MLA.

Packed input is treated as one long sequence whose angles restart with each document. So it needs no
loop over the documents, and no host sync in each layer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_npu import compat
from megatron_npu.core.extensions import transformer_engine
from megatron_npu.layers.packed_seq_params import read_packing
from megatron_npu.ops.cache import once_per_tensor
from megatron_npu.ops.packing import Packing, held_rows
from megatron_npu.ops.rotary import rotary
from megatron_npu.ops.rows import Rows
from megatron_npu.patching import Patcher
from megatron_npu.settings.fusions import fuses_rope
from megatron_npu.settings.replaced import PACKED_ROPE, ROPE, replacer_of

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


def apply_rotary_pos_emb(
    original: Callable[..., Tensor],
    t: Tensor,
    freqs: Tensor,
    config: TransformerConfig,
    cu_seqlens: Tensor | None = None,
    mscale: float = 1.0,
    cp_group: ProcessGroup | None = None,
    mla_rotary_interleaved: bool | None = False,
    inverse: bool = False,
    mla_output_remove_interleaving: bool = False,
    max_seqlen: int | None = None,
    **kwargs: Any,
) -> Tensor:
    """Rotate `t` by the angles `freqs`. What our operator lacks goes to Megatron, unpacked."""
    keywords: dict[str, Any] = {
        "cp_group": cp_group,
        "mla_rotary_interleaved": mla_rotary_interleaved,
    }
    keywords |= {"inverse": inverse, "max_seqlen": max_seqlen}
    keywords["mla_output_remove_interleaving"] = mla_output_remove_interleaving

    def by_megatron(x: Tensor, angles: Tensor, ends: Tensor | None) -> Tensor:
        known = compat.rope_keywords(original, **keywords)
        return original(x, angles, config, ends, mscale, **known, **kwargs)

    x = t
    if cu_seqlens is not None:
        if not config.apply_rope_fusion and replacer_of(PACKED_ROPE):  # it may read other angles
            return by_megatron(t, freqs, cu_seqlens)
        group = cp_group or parallel_state.get_context_parallel_group()
        packing = read_packing(cu_seqlens, None, len(t) * group.size(), group.size())
        per_token = _has_a_row_per_token(len(freqs), packing, max_seqlen)
        freqs = _packed_angles(freqs, packing, per_token, group.size(), group.rank())
        x = t.unsqueeze(1) if t.dim() == 3 else t

    # A host may replace the unfused form for one layer's call only.
    is_ours = fuses_rope(config) and (config.apply_rope_fusion or not replacer_of(ROPE))
    if inverse or mla_output_remove_interleaving or x.dim() != 4 or not is_ours:
        x = by_megatron(x, freqs, None)
    else:
        if mla_rotary_interleaved is None or compat.ROPE_INFERS_MLA:
            mla_rotary_interleaved = config.multi_latent_attention
        if mla_rotary_interleaved:  # the even channels go first, and then the odd ones
            width = freqs.shape[-1]
            x = torch.cat([x[..., 0:width:2], x[..., 1:width:2], x[..., width:]], dim=-1)
        x = rotary(x, freqs, interleaved=config.rotary_interleaved, scale=mscale)
    return x if x.dim() == t.dim() else x.squeeze(1)


def _has_a_row_per_token(rows: int, packing: Packing, longest: int | None) -> bool:
    """Whether the angles have a row for each token of the batch, and not for each position."""
    if isinstance(longest, int):  # what follows the last sequence may have no angles
        return rows > longest and rows in (sum(packing.lengths), sum(packing.tokens))
    return bool(compat.ROPE_ANGLES_MAY_BE_PER_TOKEN) and rows == sum(packing.lengths)


@once_per_tensor()
def _packed_angles(
    angles: Tensor, packing: Packing, per_token: bool, ranks: int, rank: int
) -> Tensor:
    """Select the angles of the rows that this context-parallel rank holds."""
    if per_token:
        rows = held_rows(packing, ranks, rank)
    else:
        rows = Rows(span for _, span in packing.positions(ranks, rank))
    # Hosts may give no angles for padding.
    return angles.index_select(0, rows.index(angles.device).clamp(max=len(angles) - 1))


def patch(patcher: Patcher) -> None:
    module = "megatron.core.models.common.embeddings.rope_utils"
    patcher.supply(
        module,
        {"fused_apply_rotary_pos_emb": transformer_engine.fused_apply_rotary_pos_emb},
        why="Fused RoPE",
    )
    patcher.wrap(
        f"{module}.apply_rotary_pos_emb",
        apply_rotary_pos_emb,
        why="Packed, scaled and MLA's RoPE are fused too, with no host sync in each layer",
    )

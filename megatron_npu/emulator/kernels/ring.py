"""The merge of two softmaxes over separate keys."""

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registration import kernel, require, require_float, require_like


@kernel
def npu_ring_attention_update(
    prev_attn_out: Tensor,
    prev_softmax_max: Tensor,
    prev_softmax_sum: Tensor,
    cur_attn_out: Tensor,
    cur_softmax_max: Tensor,
    cur_softmax_sum: Tensor,
    actual_seq_qlen: Tensor | None = None,
    input_layout: str = "SBH",
    input_softmax_layout: str = "",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the maximum and the sum over both sets of keys."""
    _check_layout(prev_attn_out, prev_softmax_max, actual_seq_qlen, input_layout)
    is_known = input_softmax_layout == ("TND" if input_layout == "TND" else "")
    require(is_known, "input_softmax_layout", "be TND for TND, and else empty, in the emulator")
    require_like("cur_attn_out", cur_attn_out, prev_attn_out)
    statistics = prev_softmax_max, prev_softmax_sum, cur_softmax_max, cur_softmax_sum
    for statistic in statistics:
        require_like("softmax_max' and 'softmax_sum", statistic, prev_softmax_max.float())

    maximum = torch.maximum(prev_softmax_max, cur_softmax_max)
    shares = (
        prev_softmax_sum * (prev_softmax_max - maximum).exp(),
        cur_softmax_sum * (cur_softmax_max - maximum).exp(),
    )
    total = shares[0] + shares[1]
    output = torch.zeros_like(prev_attn_out, dtype=torch.float32)
    for share, side in zip(shares, (prev_attn_out, cur_attn_out), strict=True):
        weight = (share / total).mean(-1, keepdim=True)  # so that a stale lane shows
        if input_layout == "SBH":
            weight = weight.permute(2, 0, 1, 3)
        output += (side.reshape(*weight.shape[:-1], -1) * weight).view(output.shape)
    return output.to(prev_attn_out.dtype), maximum, total


def _check_layout(output: Tensor, maximum: Tensor, ends: Tensor | None, layout: str) -> None:
    require_float("prev_attn_out", output)
    require(layout in ("SBH", "TND"), "input_layout", "be SBH or TND")
    require(output.dim() == 3, "prev_attn_out", "have 3 dimensions")
    if layout == "SBH":
        length, batch, width = output.shape
        fits = maximum.dim() == 4 and maximum.shape == (batch, maximum.shape[1], length, 8)
        require(fits and width % maximum.shape[1] == 0, "prev_softmax_max", "be [B, N, S, 8]")
        return
    require(maximum.shape == (*output.shape[:2], 8), "prev_softmax_max", "be [T, N, 8]")
    require(ends is not None and ends.dtype == torch.int64, "actual_seq_qlen", "be int64 for TND")
    assert ends is not None
    spans_all = ends.is_meta or (ends[0] == 0 and ends[-1] == len(output))
    require(spans_all, "actual_seq_qlen", "rise from 0 to the input's T")

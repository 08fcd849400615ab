"""Inference attention over an unpaged, unquantised cache."""

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.attention_scores import (
    UNLIMITED,
    read_mask,
    read_operands,
    require_triangle,
    score_blocks,
    softmax,
)
from megatron_npu.emulator.kernels.registration import kernel, require, require_like


@kernel
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    atten_mask: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return the output, and an empty tensor in the place of the log-sum-exp."""
    require(input_layout in ("BSH", "BSND", "BNSD"), "input_layout", "be BSH, BSND or BNSD")
    require(query.element_size() == 2, "query", "be fp16 or bf16")
    for name, operand in {
        "query": query,
        "key": key,
        "value": value,
        "atten_mask": atten_mask,
    }.items():
        require(operand is None or operand.is_contiguous(), name, "be contiguous")
    require_like("value", value, key)
    operands = read_operands(query, key, value, num_heads, input_layout)
    batch, heads, queries, width = operands.q.shape
    keys = operands.k.shape[2]
    require(width % 16 == 0 and width <= 512, "query", "have a head size of 16, 32, ... 512")
    require(batch <= 65536, "query", "have a batch size up to 65536")
    require(
        (num_key_value_heads or heads) == operands.groups >= heads / 64,
        "num_key_value_heads",
        "be the number of key heads, each with at most 64 query heads",
    )
    if queries == 1:
        require(keys <= 262144, "key", "have at most 262144 positions for one query")
        require(inner_precise < 2, "inner_precise", "be 0 or 1 for one query")
        sparse_mode = 1  # the device then ignores the mode and the band
    require(
        atten_mask is None or atten_mask.dim() < 4 or atten_mask.shape[1] == 1,
        "atten_mask",
        "be shared by all heads",
    )
    require_triangle(atten_mask, sparse_mode)
    hider = read_mask(
        (batch, heads, queries, keys), atten_mask, sparse_mode, pre_tokens, next_tokens
    )
    out = torch.zeros_like(operands.q)
    may_be_blind = inner_precise >= 2 or queries == 1
    for rows, scores in score_blocks(operands.q, operands.k, scale, hider, None, may_be_blind):
        # Without inner_precise, nothing is promised for a query that sees no key.
        weights = softmax(scores)[0] if inner_precise >= 2 else scores.softmax(-1)
        out[:, :, rows] = weights @ operands.v
    return operands.merge(out, query), torch.empty(0)

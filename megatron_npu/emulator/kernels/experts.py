"""Grouped GEMM and the permutation of tokens."""

import itertools

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registration import kernel, require, require_float


def _spans(group_list: Tensor | None, total: int) -> list[slice]:
    require(group_list is not None, "group_list", "be given in the emulator")
    assert group_list is not None
    is_vector = group_list.dtype == torch.int64 and group_list.dim() == 1
    require(is_vector and 0 < len(group_list) <= 1024, "group_list", "hold 1 to 1024 int64 values")
    if group_list.is_meta:  # any split gives the results their shapes
        return [slice(0, total)] + [slice(total, total)] * (len(group_list) - 1)
    ends = [0, *group_list.tolist()]
    require(ends == sorted(ends) and ends[-1] == total, "group_list", f"rise to {total}")
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _as_ends(group_list: Tensor | None, group_list_type: int | None) -> Tensor | None:
    """Type 0 lists where each group ends, and type 1 how many rows it has."""
    require(group_list_type in (None, 0, 1), "group_list_type", "be 0 or 1 outside int8")
    if group_list is None or not group_list_type:
        return group_list
    require(group_list.numel() > 1, "group_list", "have more than one count for group_list_type 1")
    return group_list.cumsum(0, dtype=group_list.dtype)


@kernel
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    group_list: Tensor | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
) -> list[Tensor]:
    """Multiply in groups that split the rows (group_type 0) or the inner dimension (2)."""
    require(split_item in (2, 3), "split_item", "be 2 or 3 in the emulator")
    require(group_type in (0, 2), "group_type", "be 0 or 2 when group_list is a tensor")
    require(len(x) == 1 and x[0].dim() == 2, "x", "be one matrix")
    (left,) = x
    require_float("x", left)
    require(left.numel(), "x", "not be empty")
    require(0 < len(weight) <= 128, "weight", "be a list of at most 128")
    require(len(weight) == 1 or left.dtype != torch.float32, "weight", "be one tensor in fp32")
    for right in weight:
        require(right.dtype == left.dtype, "weight", "have x's dtype")
        is_dense = right.is_contiguous() or right.mT.is_contiguous()
        require(is_dense, "weight", "be contiguous or transposed")
    # The last dimension in memory; of x transposed that is its first.
    widths = (left.shape[0 if group_type else 1], weight[0].shape[-1], weight[0].shape[-2])
    require(
        max(widths[: 2 if group_type else 3]) < 65536, "x' and 'weight", "be narrower than 65536"
    )
    multiply = _split_inner if group_type == 2 else _split_rows
    return [multiply(left, weight, _as_ends(group_list, group_list_type)).to(left.dtype)]


def _split_rows(x: Tensor, weight: list[Tensor], group_list: Tensor | None) -> Tensor:
    require(x.is_contiguous(), "x", "be contiguous, and not transposed, for group_type 0")
    spans, matrices = _spans(group_list, len(x)), weight[0] if weight[0].dim() == 3 else weight
    is_alike = all(m.dim() == 2 and m.stride() == matrices[0].stride() for m in matrices)
    require(len(matrices) == len(spans) and is_alike, "weight", "hold a like matrix per group")
    require(len(matrices[0]) == x.shape[1], "weight", "have as many rows as x has columns")
    return torch.cat([x[span].float() @ matrices[g].float() for g, span in enumerate(spans)])


def _split_inner(x: Tensor, weight: list[Tensor], group_list: Tensor | None) -> Tensor:
    require(x.t().is_contiguous(), "x", "be a transposed view for group_type 2")
    is_plain = len(weight) == 1 and weight[0].dim() == 2 and weight[0].is_contiguous()
    require(is_plain, "weight", "be one matrix, not transposed, for group_type 2")
    require(len(weight[0]) == x.shape[1], "weight", "have as many rows as x has columns")
    spans = _spans(group_list, x.shape[1])
    return torch.stack([x[:, span].float() @ weight[0][span].float() for span in spans])


@kernel
def npu_grouped_matmul_add_(input: Tensor, x: Tensor, weight: Tensor, group_list: Tensor) -> Tensor:
    """Add x.T @ weight over each group's rows to that group's matrix of `input`."""
    require(x.dtype in (torch.float16, torch.bfloat16), "x", "be fp16 or bf16")
    require(x.dim() == 2 and x.numel() and x.is_contiguous(), "x", "be a contiguous matrix")
    fits = weight.dtype == x.dtype and weight.dim() == 2 and len(weight) == len(x)
    require(fits and weight.is_contiguous(), "weight", "be contiguous, with x's dtype and rows")
    spans = _spans(group_list, len(x))
    shape = len(spans), x.shape[1], weight.shape[1]
    is_total = input.dtype == torch.float32 and input.shape == shape and input.is_contiguous()
    require(is_total, "input", f"be contiguous fp32 of shape {shape}")
    return input.add_(torch.stack([x[s].float().t() @ weight[s].float() for s in spans]))


def _require_rows(name: str, rows: Tensor) -> None:
    require_float(name, rows)
    require(rows.dim() == 2 and rows.numel(), name, "be a matrix that is not empty")


@kernel
def npu_moe_token_permute(tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens' copies sorted by `indices`, and the row to which each copy has gone."""
    _require_rows("tokens", tokens)
    require(indices.dtype in (torch.int32, torch.int64), "indices", "be int32 or int64")
    require(
        indices.dim() in (1, 2) and len(indices) == len(tokens), "indices", "have a row per token"
    )
    choices = indices.numel() // len(tokens)
    fits = choices <= 512 and indices.numel() < 16777215
    require(fits, "indices", "have at most 512 columns, and fewer than 16777215 elements")
    place_of_copy = indices.reshape(-1).sort(stable=True).indices.sort().indices
    permuted = tokens.new_empty(indices.numel(), tokens.shape[1])
    permuted[place_of_copy] = tokens.repeat_interleave(choices, dim=0)
    return permuted, place_of_copy.int()


@kernel
def _npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """npu_moe_token_unpermute calls this, which also returns its input for backward."""
    _require_rows("permuted_tokens", permuted_tokens)
    is_map = (
        sorted_indices.dtype == torch.int32 and sorted_indices.shape == permuted_tokens.shape[:1]
    )
    require(is_map, "sorted_indices", "be int32, with an entry per row")
    copies = permuted_tokens[sorted_indices.long()]
    if probs is None:
        return copies, permuted_tokens  # one choice per token, as on the device
    fits = probs.dim() == 2 and probs.numel() == len(copies) and probs.shape[1] <= 512
    require(
        fits and probs.dtype == copies.dtype,
        "probs",
        "be [tokens, up to 512 choices], in the tokens' dtype",
    )
    summed = torch.einsum("tk,tkh->th", probs.float(), copies.float().unflatten(0, probs.shape))
    return summed.to(copies.dtype), permuted_tokens

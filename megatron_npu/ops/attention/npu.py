"""Attention on `npu_fusion_attention`, Ascend's FlashAttention."""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.ops.attention.spec import CAUSAL, FULL, Attended, Spec
from megatron_npu.ops.cache import constant
from megatron_npu.ops.dispatch import takes_npu_kernel
from megatron_npu.ops.masks import distances, shared_causal_mask

# The sparse modes take a triangle of this size, whatever the length.
_COMPRESSED_MASK_SIZE = 2048
_CAUSAL_TOP_LEFT, _CAUSAL_BOTTOM_RIGHT, _BAND = 2, 3, 4
_ALLOW_HIDDEN_ROWS = 2
# Of a causal bias over more queries than this, the kernel needs only the last rows.
_COMPRESSED_BIAS_ROWS = 1024
_LANES = 8  # the statistics repeat each value this often


def applies(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> bool:
    """Return whether the input is on an NPU and within the limits of the kernel."""
    return spec.fused and takes_npu_kernel(
        "npu_fusion_attention", query, lambda: _limits(query, key, value, spec)
    )


def _limits(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> dict[str, bool]:
    queries, keys = len(query), len(key)
    limits = {
        "one dtype for query, key and value": query.dtype == key.dtype == value.dtype,
        "a head size up to 768": query.shape[3] <= 768,
        "value heads no wider than key heads": value.shape[3] <= key.shape[3],
        "at most 256 heads": query.shape[2] <= 256,
        "1 to 1000000 positions": keys > 0 and max(queries, keys) <= 1_000_000,
        "a batch up to 2000000": query.shape[1] <= 2_000_000,
        "dropout below 1": spec.dropout < 1,
    }
    if spec.query_lengths:
        limits["at most 1024 packed sequences"] = len(spec.query_lengths) <= 1024
        limits["a key for every packed query"] = not any(
            _has_blind_queries(*lengths, spec)
            for lengths in zip(spec.query_lengths, spec.key_lengths, strict=True)
        )
    if spec.slopes:
        limits["unpacked input for ALiBi"] = not spec.query_lengths
        limits["a full bias for ALiBi over more than 1024 queries, unless they are just causal"] = (
            queries <= _COMPRESSED_BIAS_ROWS
            or (spec.window == CAUSAL and queries == keys and spec.mask is None)
        )
    return limits


def _has_blind_queries(queries: int, keys: int, spec: Spec) -> bool:
    """Return whether the window leaves some query without any key."""
    _, right = spec.window
    return keys == 0 or (right is not None and queries > keys + right)


def attention(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Tensor:
    """Return the kernel's output, which torch_npu's own derivative makes differentiable."""
    return _output(_call(query, key, value, spec)[0], query, value)


def forward(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Attended:
    """Return the output and the softmax statistics, in the layout that `Attended` gives them."""
    output, maximum, total, _, *random_state = _call(query, key, value, spec)
    maximum, total = (_read_statistic(x, query, spec) for x in (maximum, total))
    return Attended(_output(output, query, value), maximum, total, random_state)


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, spec: Spec, attended: Attended
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, the key and the value, from the softmax statistics."""
    *operands, output = _operands(spec, query, key, value, grad, attended.output)
    seed, offset, numels = attended.random_state
    grads = torch.ops.npu.npu_fusion_attention_grad(
        *operands,
        **_settings(query, len(key), spec),
        softmax_max=_write_statistic(attended.maximum, spec),
        softmax_sum=_write_statistic(attended.total, spec),
        attention_in=output,
        scale_value=spec.scale,
        seed=seed,
        offset=offset,
        numels=numels,
    )
    d_query, d_key, d_value = grads[:3]
    d_value = d_value.view(key.shape)[..., : value.shape[3]]
    return d_query.view(query.shape), d_key.view(key.shape), d_value


def _call(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> tuple[Any, ...]:
    return torch.ops.npu.npu_fusion_attention(
        *_operands(spec, query, key, value), **_settings(query, len(key), spec), scale=spec.scale
    )


def _operands(spec: Spec, query: Tensor, *others: Tensor) -> list[Tensor]:
    tensors = [query, *(widened(x, query.shape[3]) for x in others)]
    return [(x.squeeze(1) if spec.query_lengths else x.flatten(2)).contiguous() for x in tensors]


def widened(x: Tensor, width: int) -> Tensor:
    """Pad the heads of `x` to `width`, as Ascend demands keys and values of one shape."""
    return x if x.shape[3] == width else F.pad(x, (0, width - x.shape[3]))


def _output(output: Tensor, query: Tensor, value: Tensor) -> Tensor:
    output, width = output.view(query.shape), value.shape[3]
    return output if width == query.shape[3] else output[..., :width]


def _settings(query: Tensor, keys: int, spec: Spec) -> dict[str, Any]:
    settings = masking(query, keys, spec, ("pre_tockens", "next_tockens"))
    settings.update(head_num=query.shape[2], input_layout="SBH", keep_prob=1 - spec.dropout)
    if spec.query_lengths:
        settings.update(
            input_layout="TND",
            actual_seq_qlen=list(itertools.accumulate(spec.query_lengths)),
            actual_seq_kvlen=list(itertools.accumulate(spec.key_lengths)),
        )
    if spec.slopes:
        rows = min(len(query), _COMPRESSED_BIAS_ROWS)
        settings["pse"] = _bias(spec.slopes, spec.scale, rows, keys, query.dtype, query.device)
    return settings


def masking(query: Tensor, keys: int, spec: Spec, band_names: tuple[str, str]) -> dict[str, Any]:
    """Return the kernel's keywords that say which keys are hidden.

    The training and the inference kernel spell a band's two keywords differently, so the caller
    gives them as `band_names`.
    """
    queries, batch, *_ = query.shape
    if spec.mask is not None or (
        not spec.query_lengths and _has_blind_queries(queries, keys, spec)
    ):
        mask = spec.hidden(queries, keys, query.device)
        assert mask is not None
        # The kernel broadcasts over heads, or over batch and heads, and in no other way.
        mask = mask.expand(batch if mask.shape[1] > 1 else -1, -1, -1, -1).contiguous()
        return {"atten_mask": mask, "inner_precise": _ALLOW_HIDDEN_ROWS}
    if spec.window == FULL:
        return {}
    triangle = {"atten_mask": shared_causal_mask(_COMPRESSED_MASK_SIZE, query.device)}
    if spec.window == CAUSAL:
        is_square = queries == keys and spec.query_lengths == spec.key_lengths
        return triangle | {"sparse_mode": _CAUSAL_TOP_LEFT if is_square else _CAUSAL_BOTTOM_RIGHT}
    band = (max(queries, keys) if reach is None else reach for reach in spec.window)
    return triangle | {"sparse_mode": _BAND, **dict(zip(band_names, band, strict=True))}


@functools.lru_cache(maxsize=2)
def _bias(
    slopes: tuple[float, ...],
    scale: float,
    rows: int,
    keys: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """ALiBi for the last `rows` queries. The kernel adds it before it scales."""
    with torch.inference_mode(False):
        per_head = constant(slopes, torch.float32, device)[None, :, None, None] / scale
        bias = per_head * distances(rows, keys, keys - rows, device).float()
        return bias.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _read_statistic(lanes: Tensor, query: Tensor, spec: Spec) -> Tensor:
    if not spec.query_lengths:
        return lanes[..., 0].permute(2, 0, 1)
    places = _places(spec.query_lengths, query.shape[2], query.device)
    return lanes.view(-1, _LANES)[:, 0].index_select(0, places).view(query.shape[:3])


def _write_statistic(statistic: Tensor, spec: Spec) -> Tensor:
    length, _, heads = statistic.shape
    if spec.query_lengths:
        places, flat = _places(spec.query_lengths, heads, statistic.device), statistic.flatten()
        statistic = torch.empty_like(flat).index_copy_(0, places, flat).view(length, heads)
    else:
        statistic = statistic.permute(1, 2, 0)
    return statistic[..., None].expand(*statistic.shape, _LANES).contiguous()


@functools.lru_cache(maxsize=16)
def _places(lengths: tuple[int, ...], heads: int, device: torch.device) -> Tensor:
    """Where each [token, head] lies in packed statistics: one [heads, length] block a sequence."""
    with torch.inference_mode(False):
        blocks = torch.arange(sum(lengths) * heads).split([heads * n for n in lengths])
        return torch.cat([block.view(heads, -1).t() for block in blocks]).flatten().to(device)

"""Call Ascend's attention kernels: their layouts, masks, biases and statistics."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.ops.attention.spec import CAUSAL, FULL, Attended, Spec
from megatron_npu.ops.cache import constant
from megatron_npu.ops.masks import distances, shared_causal_mask
from megatron_npu.ops.transfer import to_device

# The sparse modes take a triangle of this size, whatever the length.
_COMPRESSED_MASK_SIZE = 2048
_CAUSAL_TOP_LEFT, _CAUSAL_BOTTOM_RIGHT, _BAND = 2, 3, 4
_ALLOW_HIDDEN_ROWS = 2
# Of a causal bias over more queries than this, the kernel needs only the last rows.
COMPRESSED_BIAS_ROWS = 1024
_LANES = 8  # the statistics repeat each value this often
_BIAS_FROM_SLOPES = 2  # pse_type: subtract slope * distance from the scaled scores


class Features(NamedTuple):
    """What a call uses of the things that only a newer torch_npu or CANN has."""

    narrow_values: bool = False  # or else they are padded to the keys' width
    statistics_by_token: bool = False  # of packed input, or else they are reordered
    slopes: bool = False  # or else ALiBi is a stored bias


def has_blind_queries(queries: int, keys: int, spec: Spec) -> bool:
    """Return whether the window leaves some query without any key."""
    _, right = spec.window
    return keys == 0 or (right is not None and queries > keys + right)


def attention(query: Tensor, key: Tensor, value: Tensor, spec: Spec, features: Features) -> Tensor:
    """Return the kernel's output, which torch_npu's own derivative makes differentiable."""
    return _heads(_call(query, key, value, spec, features)[0], query, value)


def forward(query: Tensor, key: Tensor, value: Tensor, spec: Spec, features: Features) -> Attended:
    """Return the output and the softmax statistics, in the layout that `Attended` gives them."""
    output, maximum, total, _, *random_state = _call(query, key, value, spec, features)
    output = _heads(output, query, value)
    if spec.query_lengths and not features.statistics_by_token:
        statistics = (_in_token_order(x, query, spec) for x in (maximum, total))
        return Attended(output, next(statistics), next(statistics), random_state)
    lanes = [x[:, None] if spec.query_lengths else x.permute(2, 0, 1, 3) for x in (maximum, total)]
    return Attended(output, lanes[0][..., 0], lanes[1][..., 0], random_state, lanes)


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spec: Spec,
    attended: Attended,
    features: Features,
) -> tuple[Tensor, ...]:
    """Return the gradients of the query, the key, the value and any sinks, from the statistics."""
    *operands, output = _operands(spec, features, query, key, value, grad, attended.output)
    seed, offset, numels = attended.random_state
    is_second = _needs_the_second_version(spec, features)
    kernel = (
        torch.ops.npu.npu_fusion_attention_grad_v2
        if is_second
        else torch.ops.npu.npu_fusion_attention_grad
    )
    grads = kernel(
        *operands,
        **_settings(query, len(key), spec, features),
        softmax_max=_in_lanes(attended.maximum, spec, features),
        softmax_sum=_in_lanes(attended.total, spec, features),
        attention_in=output,
        scale_value=spec.scale,
        seed=seed,
        offset=offset,
        numels=numels,
    )
    d_query, d_key, d_value = grads[:3]
    results = d_query.view(query.shape), d_key.view(key.shape), _heads(d_value, key, value)
    return results if spec.sinks is None else (*results, grads[-1])


def _needs_the_second_version(spec: Spec, features: Features) -> bool:
    """The first version also takes sinks, but on some chips drops them in silence."""
    return features.slopes or spec.sinks is not None


def _call(
    query: Tensor, key: Tensor, value: Tensor, spec: Spec, features: Features
) -> tuple[Any, ...]:
    is_second = _needs_the_second_version(spec, features)
    kernel = (
        torch.ops.npu.npu_fusion_attention_v2 if is_second else torch.ops.npu.npu_fusion_attention
    )
    operands = _operands(spec, features, query, key, value)
    return kernel(*operands, **_settings(query, len(key), spec, features), scale=spec.scale)


def _operands(spec: Spec, features: Features, query: Tensor, *others: Tensor) -> list[Tensor]:
    tensors = [
        query,
        *(x if features.narrow_values else widened(x, query.shape[3]) for x in others),
    ]
    return [(x.squeeze(1) if spec.query_lengths else x.flatten(2)).contiguous() for x in tensors]


def widened(x: Tensor, width: int) -> Tensor:
    """Pad the heads of `x` to `width`, for a kernel that demands keys and values of one shape."""
    return x if x.shape[3] == width else F.pad(x, (0, width - x.shape[3]))


def _heads(result: Tensor, like: Tensor, value: Tensor) -> Tensor:
    """Return a result with the positions and heads of `like`, and the values' width."""
    result, width = result.view(*like.shape[:3], -1), value.shape[3]
    return result if result.shape[3] == width else result[..., :width]


def _settings(query: Tensor, keys: int, spec: Spec, features: Features) -> dict[str, Any]:
    spelling = "tokens" if _needs_the_second_version(spec, features) else "tockens"
    settings = masking(query, keys, spec, (f"pre_{spelling}", f"next_{spelling}"))
    settings.update(head_num=query.shape[2], input_layout="SBH", keep_prob=1 - spec.dropout)
    if spec.query_lengths:
        settings.update(
            input_layout="TND",
            actual_seq_qlen=list(itertools.accumulate(spec.query_lengths)),
            actual_seq_kvlen=list(itertools.accumulate(spec.key_lengths)),
        )
    if features.statistics_by_token:
        settings["softmax_layout"] = "TND"
    if features.slopes:
        slopes = constant(spec.slopes, torch.float32, query.device)
        settings.update(pse=slopes, pse_type=_BIAS_FROM_SLOPES)
    elif spec.slopes:
        rows = min(len(query), COMPRESSED_BIAS_ROWS)
        settings["pse"] = _bias(spec.slopes, spec.scale, rows, keys, query.dtype, query.device)
    if spec.sinks is not None:
        settings["sink"] = spec.sinks.float()
    return settings


def masking(query: Tensor, keys: int, spec: Spec, band_names: tuple[str, str]) -> dict[str, Any]:
    """Return the kernel's keywords that say which keys are hidden.

    The kernels spell a band's two keywords differently, so the caller gives them as `band_names`.
    """
    queries = len(query)
    is_blind = not spec.query_lengths and has_blind_queries(queries, keys, spec)
    if spec.mask is not None or is_blind:
        settings: dict[str, Any] = {"atten_mask": _full_mask(query, keys, spec)}
        if is_blind or spec.may_hide_all_keys:  # a slower mode
            settings["inner_precise"] = _ALLOW_HIDDEN_ROWS
        return settings | _band_of_a_full_mask(queries, keys, spec, band_names)
    if spec.window == FULL:
        return {}
    triangle = {"atten_mask": shared_causal_mask(_COMPRESSED_MASK_SIZE, query.device)}
    if spec.window == CAUSAL:
        is_square = queries == keys and spec.query_lengths == spec.key_lengths
        return triangle | {"sparse_mode": _CAUSAL_TOP_LEFT if is_square else _CAUSAL_BOTTOM_RIGHT}
    band = (max(queries, keys) if reach is None else reach for reach in spec.window)
    return triangle | {"sparse_mode": _BAND, **dict(zip(band_names, band, strict=True))}


def _full_mask(query: Tensor, keys: int, spec: Spec) -> Tensor:
    mask = spec.hidden(len(query), keys, query.device)
    assert mask is not None
    # The kernel broadcasts over heads, or over batch and heads, and in no other way.
    return mask.expand(query.shape[1] if mask.shape[1] > 1 else -1, -1, -1, -1).contiguous()


def _band_of_a_full_mask(
    queries: int, keys: int, spec: Spec, band_names: tuple[str, str]
) -> dict[str, int]:
    """The kernel skips no block of a full mask but outside a band, anchored at the top left."""
    if queries != keys:
        return {}
    sides = zip(band_names, spec.window, strict=True)
    return {name: reach for name, reach in sides if reach is not None}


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


def _in_token_order(lanes: Tensor, query: Tensor, spec: Spec) -> Tensor:
    places = _places(spec.query_lengths, query.shape[2], query.device)
    return lanes.view(-1, _LANES)[:, 0].index_select(0, places).view(query.shape[:3])


def _in_lanes(statistic: Tensor, spec: Spec, features: Features) -> Tensor:
    length, _, heads = statistic.shape
    if not spec.query_lengths:
        statistic = statistic.permute(1, 2, 0)
    elif features.statistics_by_token:
        statistic = statistic[:, 0]
    else:
        places, flat = _places(spec.query_lengths, heads, statistic.device), statistic.flatten()
        statistic = torch.empty_like(flat).index_copy_(0, places, flat).view(length, heads)
    return statistic[..., None].expand(*statistic.shape, _LANES).contiguous()


@functools.lru_cache(maxsize=16)
def _places(lengths: tuple[int, ...], heads: int, device: torch.device) -> Tensor:
    """Where each [token, head] lies in packed statistics: one [heads, length] block a sequence."""
    with torch.inference_mode(False):
        blocks = torch.arange(sum(lengths) * heads).split([heads * n for n in lengths])
        places = torch.cat([block.view(heads, -1).t() for block in blocks]).flatten()
        return to_device(places, device)

"""What the attention kernels share: layouts, masks and biases, and scores a block at a time."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registration import require, require_float

UNLIMITED = 2147483647
_BLOCK = 512
_BIAS_ROWS = 1024
# For each layout, where B, N, S and D are once H is split into N and D, and TND is given a B.
AXES = {
    "SBH": (1, 2, 0, 3),
    "BSH": (0, 2, 1, 3),
    "BSND": (0, 2, 1, 3),
    "BNSD": (0, 1, 2, 3),
    "TND": (0, 2, 1, 3),
}


@dataclass
class Operands:
    """The query, key and value in fp32, as [B, N, S, D], with keys repeated for each query head."""

    q: Tensor
    k: Tensor
    v: Tensor
    layout: str
    groups: int

    def split(self, x: Tensor) -> Tensor:
        """Return a tensor that has the query's layout as [B, N, S, D]."""
        return _to_bnsd(x, self.layout, self.q.shape[1])

    def merge(self, x: Tensor, like: Tensor) -> Tensor:
        """Return a [B, N, S, D] tensor in the layout and the dtype of `like`, with its own D."""
        arranged = x.permute(*map(AXES[self.layout].index, range(4)))
        return arranged.to(like.dtype).reshape(*like.shape[:-1], -1)

    def sum_groups(self, x: Tensor) -> Tensor:
        """Sum a gradient over the query heads that share a key head."""
        return x.unflatten(1, (self.groups, -1)).sum(2)


def _to_bnsd(x: Tensor, layout: str, heads: int) -> Tensor:
    x = x[None] if layout == "TND" else x
    return (x.unflatten(2, (heads, -1)) if x.dim() == 3 else x).permute(AXES[layout]).float()


def read_operands(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> Operands:
    """Check the operands against the kernels' limits, and bring them into one layout."""
    require(layout in AXES, "input_layout", f"be one of {', '.join(AXES)} in the emulator")
    require_float("query", query)
    for name, operand in (("query", query), ("key", key)):
        require(operand.dtype == query.dtype, name, "have the query's dtype")
        require(operand.dim() == len(layout), name, f"have {len(layout)} dimensions for {layout}")
        require(operand.numel(), name, "not be empty")
    is_like_the_key = value.dtype == key.dtype and value.shape[:-1] == key.shape[:-1]
    fits = is_like_the_key and 0 < value.shape[-1] <= key.shape[-1]
    require(fits, "value", "have the key's dtype and shape, or a smaller head size")
    require(0 < heads <= 256, "head_num", "be from 1 to 256")
    is_split = "N" in layout
    require(is_split or query.shape[2] % heads == 0, "head_num", "divide the query's H")
    q = _to_bnsd(query, layout, heads)
    require(q.shape[1] == heads, "head_num", "be the number of query heads")
    width = q.shape[3]
    require(width <= 768, "query", "have a head size up to 768")
    has_width = key.shape[-1] == width if is_split else key.shape[-1] % width == 0
    require(has_width, "key", "have the query's head size")
    key_heads = key.shape[-1] // width  # which is 1, and unused, if the layout has N
    require(value.shape[-1] % key_heads == 0, "value", "have the key's number of heads")
    k, v = (_to_bnsd(x, layout, key_heads) for x in (key, value))
    require(len(k) == len(q), "key", "have the query's batch size")
    require(len(q) <= 2_000_000, "query", "have a batch size up to 2000000")
    for name, operand in (("query", q), ("key", k)):
        require(operand.shape[2] <= 1_000_000, name, "have at most 1000000 positions")
    groups = k.shape[1]
    require(heads % groups == 0, "key", "have a number of heads that divides head_num")
    k, v = (x.repeat_interleave(heads // groups, dim=1) for x in (k, v))
    return Operands(q, k, v, layout, groups)


# From the positions of some queries, as a column, and of all keys to what is hidden of them.
Hider = Callable[[Tensor, Tensor], Tensor]


def read_mask(
    shape: tuple[int, ...], atten_mask: Tensor | None, sparse_mode: int, before: int, after: int
) -> Hider | None:
    """Check a mask, and return the function that says what it hides.

    `shape` is that of one sequence's scores.
    """
    if atten_mask is None:
        return None  # and with it sparse_mode is ignored, as on the device
    require(atten_mask.dtype in (torch.bool, torch.uint8), "atten_mask", "be bool or uint8")
    require(sparse_mode in range(5), "sparse_mode", "be from 0 to 4 in the emulator")
    batch, heads, queries, keys = shape
    if sparse_mode >= 2:
        shift = 0 if sparse_mode == 2 else keys - queries
        before, after = (before, after) if sparse_mode == 4 else (UNLIMITED, 0)
        return lambda i, j: (j > i + shift + after) | (j < i + shift - before)

    leading = ((), (1, 1), (batch, 1), (batch, heads))
    fits = atten_mask.shape in [(*sizes, queries, keys) for sizes in leading]
    require(fits, "atten_mask", "be [Sq,Skv], [1,1,Sq,Skv], [B,1,Sq,Skv] or [B,N,Sq,Skv]")

    def given(i: Tensor, j: Tensor) -> Tensor:
        hidden = atten_mask[..., i[:, 0], :].bool()
        agrees = sparse_mode == 1 or not (((j > i + after) | (j < i - before)) & ~hidden).any()
        require(agrees, "atten_mask", "hide all that pre_tockens and next_tockens skip")
        return hidden

    return given


_LIBC = ctypes.CDLL(None)


def require_triangle(atten_mask: Tensor | None, sparse_mode: int) -> None:
    """Refuse any mask but the fixed triangle that the sparse modes from 2 on demand."""
    if atten_mask is not None and sparse_mode >= 2:
        is_triangle = atten_mask.shape == (2048, 2048) and _has_the_triangles_bytes(atten_mask)
        require(
            is_triangle, "atten_mask", "be the 2048 by 2048 mask that is True above the diagonal"
        )


def _has_the_triangles_bytes(mask: Tensor) -> bool:
    """Every call of the kernel asks this of 4 MiB, and `torch.equal` takes five times as long."""
    if mask.is_meta:
        return True
    given, triangle = mask.bool().contiguous(), _triangle()
    addresses = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (given, triangle))
    return _LIBC.memcmp(*addresses, ctypes.c_size_t(triangle.nbytes)) == 0


@functools.cache
def _triangle() -> Tensor:
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def read_bias(shape: tuple[int, ...], pse: Tensor, is_causal: bool) -> Hider:
    """Check a position bias, and return the function that gives its values for some queries."""
    batch, heads, queries, keys = shape
    if pse.shape in ((batch, heads, queries, keys), (1, heads, queries, keys)):
        return lambda i, j: pse[:, :, i[:, 0]].float()
    if pse.shape == (batch, heads, 1, keys):
        return lambda i, j: pse.float()
    is_compressed = pse.shape in [(size, heads, _BIAS_ROWS, keys) for size in (1, batch)]
    require(
        is_compressed and is_causal and queries == keys > _BIAS_ROWS,
        "pse",
        "be [B,N,Sq,Skv], [B,N,1,Skv], [1,N,Sq,Skv], or the last 1024 rows of a causal square",
    )
    by_distance = pse.is_meta or torch.equal(pse[..., 1:, 1:], pse[..., :-1, :-1])
    require(by_distance, "pse", "depend on the distance alone if it is compressed")
    return lambda i, j: pse[:, :, -1].float()[..., (keys - 1 - i + j).clamp(max=keys - 1)]


def read_slopes(shape: tuple[int, ...], slopes: Tensor, scale: float) -> Hider:
    """The same for ALiBi from slopes, which the kernel adds after scaling."""
    batch, heads, queries, keys = shape
    fits = slopes.dtype == torch.float32 and slopes.shape in ((heads,), (batch, heads))
    require(fits, "pse", "be fp32 slopes, [N] or [B,N], for pse_type 2")
    require(queries == keys, "key", "be as long as the query for pse_type 2")
    return lambda i, j: -slopes[..., None, None] * (i - j).abs() / scale


def score_blocks(
    q: Tensor, k: Tensor, scale: float, hider: Hider | None, bias: Hider | None, may_be_blind: bool
) -> Iterator[tuple[slice, Tensor]]:
    """Yield some of one sequence's queries, and their scores with -inf where hidden."""
    if q.is_meta:  # which has a shape, and no scores
        return
    j = torch.arange(k.shape[2])
    for i in torch.arange(q.shape[2])[:, None].split(_BLOCK):
        rows = slice(int(i[0]), int(i[-1]) + 1)
        scores = torch.einsum("bnid,bnjd->bnij", q[:, :, rows], k)
        scores = (scores if bias is None else scores + bias(i, j)) * scale
        if hider is not None:
            hidden = hider(i, j)
            sees_keys = may_be_blind or not hidden.all(-1).any()
            require(sees_keys, "inner_precise", "be 2 if a query sees no key, which TND forbids")
            scores = torch.where(hidden, -torch.inf, scores)
        yield rows, scores


def softmax(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights, each query's largest score, and its sum of exponentials."""
    maximum = scores.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    weights = (scores - maximum).exp()
    total = weights.sum(-1, keepdim=True).clamp(min=1)  # below 1 only where no key is seen
    return weights / total, maximum, total

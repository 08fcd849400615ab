"""Count the flops of an operator's call, and the bytes that it moves, from its shapes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from megatron_npu.rehearsal.events import ATTENTION, MATMUL, OTHER, Work

# The names of the two factors.
_GEMMS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "npu_all_gather_base_mm": ("input", "x2"),
    "npu_mm_reduce_scatter_base": ("input", "x2"),
}
# These touch only as much of their first operand as they read from it or write to it.
_READ_A_PART = {"embedding", "gather", "index", "index_select", "take"}
_WRITE_A_PART = {"index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_"}
_UNLIMITED = 2**31 - 1


def work_of(
    name: str,
    given: dict[str, Any],
    launches: int,
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
) -> Work:
    """Describe a call, whose arguments are `given` by name. Only shapes are looked at."""
    if name in _READ_A_PART:
        reads = [*reads[1:], *writes]
    elif name in _WRITE_A_PART:
        writes = reads[-1:]
        reads = [*reads[1:], *writes]
    tensors = [*reads, *writes]
    on_device = sum(_bytes(tensor) for tensor in tensors if not tensor.is_cpu)
    on_host = sum(_bytes(tensor) for tensor in tensors if tensor.is_cpu and tensor.dim())
    kind, flops, dtype = _arithmetic(name.removesuffix("_"), given)
    return Work(kind, launches, flops, str(dtype).removeprefix("torch."), on_device, on_host)


def _bytes(tensor: Tensor) -> int:
    """An expanded dimension is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize if tensor.numel() else 0


def _arithmetic(name: str, given: dict[str, Any]) -> tuple[str, float, torch.dtype]:
    if name in _GEMMS:
        left, right = (given[factor] for factor in _GEMMS[name])
        gathered = given["world_size"] if name == "npu_all_gather_base_mm" else 1
        return MATMUL, 2.0 * gathered * left.numel() * right.shape[-1], left.dtype
    if name == "npu_grouped_matmul":
        left, right = given["x"][0], given["weight"][0]
        return MATMUL, 2.0 * left.numel() * right.shape[-1], left.dtype
    if name == "npu_grouped_matmul_add":
        return MATMUL, 2.0 * given["x"].numel() * given["weight"].shape[1], given["x"].dtype
    if name.startswith("npu_fused_linear"):  # whose softmax is taken to hide behind its GEMMs
        gemms = 1 if "backward" not in name else 3 if given.get("softmax") is None else 2
        x = given["input"]
        return MATMUL, 2.0 * gemms * x.numel() * len(given["weight"]), x.dtype
    if name.startswith("npu_fusion_attention"):
        return ATTENTION, _attention_flops(given, "_grad" in name), given["query"].dtype
    if name.startswith(("npu_lightning_indexer", "npu_sparse_")):
        return ATTENTION, _sparse_attention_flops(name, given), given["query"].dtype
    return OTHER, 0.0, torch.float32


def _sparse_attention_flops(name: str, given: dict[str, Any]) -> float:
    """The lengths are on the device, so this counts as if a call had one sequence."""
    query, keys = given["query"], len(given["key"])
    seen = keys - (len(query) - 1) / 2
    if name == "npu_lightning_indexer":
        return 2.0 * query.numel() * seen
    values, scores = query.numel(), query.numel() + given["query_rope"].numel()
    widths = {
        "npu_sparse_flash_attention": scores + values,
        "npu_sparse_flash_attention_grad": 3 * scores + 2 * values,
    }
    width = widths.get(name) or scores + 3 * given["query_index"].numel()
    return 2.0 * width * min(seen, given["sparse_indices"].shape[-1])


def _attention_flops(given: dict[str, Any], is_backward: bool) -> float:
    """Forward has a GEMM as wide as a key and one as wide as a value; backward three and two."""
    query, key, value = given["query"], given["key"], given["value"]
    pairs = sum(_visible_pairs(given, *lengths) for lengths in _sequences(given))
    rows = query.shape[given["input_layout"].replace("T", "S").index("S")]
    key_width = query.numel() // rows  # over all samples and heads
    value_width = key_width * value.shape[-1] / key.shape[-1]
    return (
        2.0 * pairs * (3 * key_width + 2 * value_width if is_backward else key_width + value_width)
    )


def _sequences(given: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """Yield the number of queries and of keys in each sequence."""
    layout = given["input_layout"]
    if layout != "TND":
        yield given["query"].shape[layout.index("S")], given["key"].shape[layout.index("S")]
        return
    queries, keys = (
        [end - start for start, end in itertools.pairwise([0, *given[name]])]
        for name in ("actual_seq_qlen", "actual_seq_kvlen")
    )
    yield from zip(queries, keys, strict=True)


def _visible_pairs(given: dict[str, Any], queries: int, keys: int) -> int:
    """Count the scores that the kernel computes. It skips only what its band rules out."""
    mode = given.get("sparse_mode", 0)
    if given.get("atten_mask") is None or mode == 1:
        return queries * keys
    before, after = (
        given.get(f"{side}_tockens", given.get(f"{side}_tokens", _UNLIMITED))
        for side in ("pre", "next")
    )
    if mode in (2, 3):
        before, after = _UNLIMITED, 0
    diagonal = numpy.arange(queries) + (keys - queries if mode in (3, 4) else 0)
    first, last = numpy.maximum(diagonal - before, 0), numpy.minimum(diagonal + after, keys - 1)
    return int(numpy.maximum(last - first + 1, 0).sum())

"""A stand-in for the package grouped_gemm, on which local grouped experts run before 0.17."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import SimpleNamespace

from torch import Tensor

from megatron_npu import compat
from megatron_npu.ops.grouped_matmul import grouped_matmul
from megatron_npu.ops.groups import Groups
from megatron_npu.patching import Patcher, holding

# Megatron passes `gmm` no config, so the experts that call it leave their choice here.
_is_fused = ContextVar("is_fused", default=True)


def fusing(is_fused: bool) -> AbstractContextManager[None]:
    """Say whether the calls of `gmm` inside the block may use the fused operator."""
    return holding(_is_fused, is_fused)


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """Multiply each group of rows of `a`, which `batch_sizes` counts, by its matrix in `b`."""
    groups = Groups.of(batch_sizes, a.device)
    return grouped_matmul(a, b.mT if trans_b else b, groups, fused=_is_fused.get())


def patch(patcher: Patcher) -> None:
    ops = SimpleNamespace(gmm=gmm)
    patcher.supply(
        "megatron.core.transformer.moe.grouped_gemm_util",
        {"grouped_gemm": SimpleNamespace(ops=ops), "ops": ops},
        why="Local grouped experts without the package grouped_gemm",
        releases=compat.LOCAL_LAYERS_GROUP_EXPERTS,
    )

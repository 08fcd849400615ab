"""Megatron's layers for inference, which need Transformer Engine and are never built here."""

from torch import nn

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def is_inference_column_parallel_linear(module: nn.Module) -> bool:
    """Say no, because `transformer_impl="inference_optimized"` is refused at validation."""
    return False


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.tensor_parallel.inference_layers.is_inference_column_parallel_linear",
        is_inference_column_parallel_linear,
        why="Multi-token prediction asks about classes that only TE would make real",
        releases=Releases(since="0.20"),
    )

"""The provider of the classes in Transformer Engine's layer specs, which hands out ours."""

from megatron_npu import compat
from megatron_npu.core.extensions import transformer_engine
from megatron_npu.core.extensions.transformer_engine.grouped_linear import (
    TEColumnParallelGroupedLinear,
)
from megatron_npu.patching import Patcher


def patch(patcher: Patcher) -> None:
    patcher.supply(
        "megatron.core.extensions.transformer_engine_spec_provider",
        {"TEColumnParallelGroupedLinear": TEColumnParallelGroupedLinear},
        if_used=transformer_engine.LAYERS,
        why="If this module was imported before the adaptation, it has no grouped experts",
        releases=compat.HAS_TE_SPEC_PROVIDER,
    )

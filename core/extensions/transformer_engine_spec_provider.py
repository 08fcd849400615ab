"""The provider of the classes in Transformer Engine's layer specs, which hands out ours."""

from megatron_npu import compat
from megatron_npu.core.extensions import transformer_engine
from megatron_npu.patching import Patcher


def patch(patcher: Patcher) -> None:
    patcher.add(
        "megatron.core.extensions.transformer_engine_spec_provider",
        transformer_engine.LAYERS,
        why="Imported before the patch, it takes grouped experts to be missing",
        releases=compat.HAS_TE_SPEC_PROVIDER,
    )

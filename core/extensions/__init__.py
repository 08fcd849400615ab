"""Mirrors megatron.core.extensions."""

from megatron_npu.core.extensions import transformer_engine, transformer_engine_spec_provider
from megatron_npu.patching import Patcher


def patch_transformer_engine(patcher: Patcher) -> None:
    """Stand in for Transformer Engine. This must precede the import of any layer spec."""
    transformer_engine.patch(patcher)
    transformer_engine_spec_provider.patch(patcher)

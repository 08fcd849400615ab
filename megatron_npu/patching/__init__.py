"""Replace, wrap and add Megatron's attributes, keep the record, and undo."""

from megatron_npu.patching.patcher import Patcher
from megatron_npu.patching.record import Patch
from megatron_npu.patching.shadow import ModuleOverlay, holding, overriding, shadowing
from megatron_npu.patching.signatures import overrides

__all__ = ["ModuleOverlay", "Patch", "Patcher", "holding", "overrides", "overriding", "shadowing"]

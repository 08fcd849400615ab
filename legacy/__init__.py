"""Mirrors megatron.legacy, which Megatron-LM's source has up to 0.17 and no wheel has.

Nothing here imports it: the replacements stand on the core overlay.
"""

from megatron_npu.legacy.model import attention, fusions, gpt_model, language_model, transformer
from megatron_npu.patching import Patcher


def patch_legacy(patcher: Patcher) -> None:
    fusions.patch(patcher)
    attention.patch(patcher)
    transformer.patch(patcher)
    language_model.patch(patcher)
    gpt_model.patch(patcher)

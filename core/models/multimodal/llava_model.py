"""LLaVA, which splits its sequence among ranks only where it finds Transformer Engine."""

from megatron_npu.core.extensions import transformer_engine
from megatron_npu.patching import Patcher


def patch(patcher: Patcher) -> None:
    patcher.supply(
        "megatron.core.models.multimodal.llava_model",
        {**transformer_engine.IS_INSTALLED, "HAVE_TEX": True, "tex": transformer_engine.TEX},
        if_used=transformer_engine.LAYERS,
        why="Sequence and context parallelism for a vision-language model",
    )

"""The layer specs of sparse and linear attention, which look for Transformer Engine."""

from megatron_npu.core.extensions import transformer_engine
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def patch(patcher: Patcher) -> None:
    patcher.supply(
        "megatron.core.models.gpt.experimental_attention_variant_module_specs",
        transformer_engine.IS_INSTALLED,
        if_used=transformer_engine.names_for_specs(),
        why="TE specs build our layers",
        releases=Releases(since="0.19", before="0.20"),
    )

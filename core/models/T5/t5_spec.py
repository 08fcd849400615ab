"""T5's layer specs, which look for Transformer Engine as they are imported."""

from megatron_npu.core.extensions import transformer_engine
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def patch(patcher: Patcher) -> None:
    patcher.supply(
        "megatron.core.models.T5.t5_spec",
        transformer_engine.IS_INSTALLED,
        if_used=transformer_engine.names_for_specs(),
        why="TE specs build our layers",
        releases=Releases(before="0.20"),
    )

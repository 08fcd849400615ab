"""Self-attention, which falls back on Transformer Engine's norm for queries and keys."""

from megatron_npu.core.extensions import transformer_engine
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def patch(patcher: Patcher) -> None:
    patcher.supply(
        "megatron.core.transformer.attention",
        {"TENorm": transformer_engine.LAYERS["TENorm"]},
        why="The default norm for queries and keys",
        releases=Releases(since="0.18"),
    )

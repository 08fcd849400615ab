"""The loss of `--cross-entropy-loss-fusion`, which has its own copy of one step from 0.21."""

from megatron_npu.core.ops.loss.cross_entropy import gather_predicted_logits
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.core.ops.loss.fused_cross_entropy._gather_predicted_logits",
        gather_predicted_logits,
        why="--cross-entropy-loss-fusion also assigns through a boolean mask",
        releases=Releases(since="0.21"),
    )

"""The router's helpers, without Transformer Engine and with the z-loss in fp32."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from megatron_npu.features import expert_groups
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def z_loss_func(
    original: Callable[..., Tensor], logits: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Compute the z-loss in fp32, whatever the dtype of the logits."""
    return original(logits.float(), *args, **kwargs)


def group_limited_topk(
    original: Callable[..., tuple[Tensor, Tensor]],
    scores: Tensor,
    topk: int,
    num_tokens: int,
    num_experts: int,
    num_groups: int,
    group_topk: int,
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts within its best groups, which an option may score otherwise."""
    if expert_groups.are_scored_otherwise():
        return expert_groups.best_experts(scores, topk, num_groups, group_topk)
    return original(scores, topk, num_tokens, num_experts, num_groups, group_topk)


def patch(patcher: Patcher) -> None:
    module = "megatron.core.transformer.moe.moe_utils"
    patcher.supply(
        module,
        {"te_general_gemm": None},
        why="The router reads a name that only TE would define",
        releases=Releases(since="0.13", before="0.17"),
    )
    patcher.wrap(f"{module}.z_loss_func", z_loss_func, why="The z-loss in fp32")
    patcher.wrap(
        f"{module}.group_limited_topk",
        group_limited_topk,
        why="DeepSeek's models score a group by its best expert, or by its best two",
    )

"""Mirrors megatron.core.optimizer, and puts our Adam where Transformer Engine's would be."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from megatron.core.utils import get_model_config

from megatron_npu.core.distributed.torch_fully_sharded_data_parallel import (
    TorchFullyShardedDataParallel,
)
from megatron_npu.core.optimizer import clip_grads, distrib_optimizer, optimizer
from megatron_npu.features import clipping, optimizer_instances
from megatron_npu.features.fsdp import sharded
from megatron_npu.ops import usage
from megatron_npu.patching import Patcher
from megatron_npu.settings import options
from megatron_npu.stubs.adam import MAIN_COPY, FusedAdam

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
    from megatron.core.transformer import MegatronModule


def get_megatron_optimizer(
    original: Callable[..., Any],
    config: OptimizerConfig,
    model_chunks: Sequence[MegatronModule],
    *args: Any,
    **kwargs: Any,
) -> MegatronOptimizer:
    """Build the optimizer, for FSDP's shards too, and give it the options of the model's config."""
    if isinstance(model_chunks[0], TorchFullyShardedDataParallel):
        result = sharded.build(original, config, model_chunks[0], *args, **kwargs)
    else:
        with optimizer_instances.expert_groups_of_one_instance():
            result = original(config, model_chunks, *args, **kwargs)
        optimizer_instances.number_instances(result)
    model_config = get_model_config(model_chunks[0])
    clipping.choose_clipping(result, model_config)
    for member in getattr(result, "chained_optimizers", [result]):
        _set_up_adam(member, is_fused=options.fuses(model_config, "adamw"))
    return result


def _set_up_adam(member: MegatronOptimizer, is_fused: bool) -> None:
    """Tell our Adam whether to fuse, and which parameters are main copies that it may move."""
    adam = getattr(member, "optimizer", None)
    if not isinstance(adam, FusedAdam):
        return
    adam.use_fused_kernel = is_fused
    if is_fused:  # the start-up summary comes before the first step
        usage.ran("adamw", "_fused_adamw_")
    for name in ("fp32_from_float16_groups", "shard_fp32_from_float16_groups"):
        for param in itertools.chain(*getattr(member, name, ())):
            setattr(param, MAIN_COPY, True)


def patch_optimizer(patcher: Patcher) -> None:
    """Run Megatron's optimizers on our Adam and our rules for clipping."""
    package = "megatron.core.optimizer"
    patcher.supply(
        package,
        {"Adam": FusedAdam},
        if_used={"USING_PYTORCH_OPTIMIZER": False},
        why="Fused AdamW without apex",
    )
    optimizer.patch(patcher)
    distrib_optimizer.patch(patcher)
    clip_grads.patch(patcher)
    patcher.wrap(
        f"{package}.get_megatron_optimizer",
        get_megatron_optimizer,
        why="The optimizer follows the model's options, and takes FSDP's shards",
    )

"""Mirrors megatron.core.optimizer, and puts our Adam where Transformer Engine's would be."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import megatron.core.optimizer
from megatron.core.utils import get_model_config

from megatron_npu.core.distributed.torch_fully_sharded_data_parallel import (
    TorchFullyShardedDataParallel,
)
from megatron_npu.core.optimizer import (
    clip_grads,
    distrib_optimizer,
    optimizer,
    optimizer_config,
    qk_clip,
)
from megatron_npu.features import clipping, optimizer_instances
from megatron_npu.features.fsdp import sharded
from megatron_npu.features.offload.choice import choose_adam
from megatron_npu.ops import usage
from megatron_npu.patching import Patcher, overriding
from megatron_npu.settings import options
from megatron_npu.stubs.adam import MAIN_COPY, FusedAdam

if TYPE_CHECKING:
    from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer, OptimizerConfig
    from megatron.core.transformer import MegatronModule


def get_megatron_optimizer(
    original: Callable[..., Any],
    config: OptimizerConfig,
    model_chunks: Sequence[MegatronModule],
    *args: Any,
    **kwargs: Any,
) -> MegatronOptimizer:
    """Build the optimizer, for FSDP's shards too, and give it the options of the model's config."""
    model_config = get_model_config(model_chunks[0])
    ddp_config = getattr(model_chunks[0], "ddp_config", None)
    adam, config = choose_adam(config, model_config, ddp_config)
    if isinstance(model_chunks[0], TorchFullyShardedDataParallel):
        result = sharded.build(original, config, model_chunks[0], *args, **kwargs)
    else:
        with (
            optimizer_instances.expert_groups_of_one_instance(),
            overriding(vars(megatron.core.optimizer), {"Adam": adam}),
        ):
            result = original(config, model_chunks, *args, **kwargs)
        optimizer_instances.number_instances(result)
    clipping.choose_clipping(result, model_config)
    for member in getattr(result, "chained_optimizers", [result]):
        _set_up_adam(member, is_fused=options.fuses(model_config, "adamw"))
        if options.get(model_config, "qk_clip"):
            qk_clip.note_shards(member)
        if config.use_precision_aware_optimizer and not member.is_stub_optimizer:
            _show_shards_as_main_weights(member)
    return result


def _set_up_adam(member: MegatronOptimizer, is_fused: bool) -> None:
    """Tell our Adam whether to fuse, and which parameters are main copies that it may move."""
    adam = getattr(member, "optimizer", None)
    if not isinstance(adam, FusedAdam):
        return
    adam.use_fused_kernel = is_fused
    if is_fused:  # the start-up summary comes before the first step
        usage.ran("adamw", "_fused_adamw_")
    if member.config.use_precision_aware_optimizer:
        return
    for name in ("fp32_from_float16_groups", "shard_fp32_from_float16_groups"):
        for param in itertools.chain(*getattr(member, name, ())):
            setattr(param, MAIN_COPY, True)


def _show_shards_as_main_weights(member: DistributedOptimizer) -> None:
    """`--log-params-norm` reads `main_param`, and would leave out each weight that has none."""
    for param, shard in distrib_optimizer.shards_of_16_bit_weights(member):
        vars(param)["main_param"] = shard


def patch_optimizer(patcher: Patcher) -> None:
    """Run Megatron's optimizers on our Adam and our rules for clipping."""
    package = "megatron.core.optimizer"
    patcher.supply(
        package,
        {"Adam": FusedAdam},
        if_used={"USING_PYTORCH_OPTIMIZER": False},
        why="Fused AdamW without apex",
    )
    optimizer_config.patch(patcher)
    optimizer.patch(patcher)
    distrib_optimizer.patch(patcher)
    clip_grads.patch(patcher)
    qk_clip.patch(patcher)
    patcher.wrap(
        f"{package}.get_megatron_optimizer",
        get_megatron_optimizer,
        why="The optimizer follows the model's options, and takes FSDP's shards",
    )

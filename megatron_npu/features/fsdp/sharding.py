"""Shard a model with FSDP1, with FSDP2, or by its own `fully_shard` method."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from megatron_npu import compat
from megatron_npu.errors import UnsupportedError
from megatron_npu.features.fsdp.placement import materialize, share_buffers
from megatron_npu.features.fsdp.settings import Settings
from megatron_npu.features.fsdp.units import Sharded, lacks_main_copy
from megatron_npu.log import notice

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig


def shard_model(
    model: Any,
    config: TransformerConfig,
    ddp_config: DistributedDataParallelConfig,
    group: ProcessGroup,
    further_units: Iterable[type],
) -> Sharded:
    """Shard a model over `group`. FSDP2 also makes each module of `further_units` a unit."""
    from megatron_npu.features.fsdp import fsdp1, fsdp2  # slow to import

    if config.use_fsdp1:
        return fsdp1.shard(model, config, group)
    path = getattr(ddp_config, "fsdp2_config_path", None) or config.fsdp2_config_path
    if hasattr(model, "fully_shard") and _shards_itself(model, group, path):
        mesh = next(p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
        return Sharded(model, mesh, [p for p in model.parameters() if not isinstance(p, DTensor)])
    settings = Settings.read(path, group.size())
    if settings.reshard_after_forward is None:
        asked = compat.newer_attribute(ddp_config, "reshard_after_forward")
        settings = dataclasses.replace(settings, reshard_after_forward=asked)
    return fsdp2.shard(model, config, group, settings, further_units)


def _shards_itself(model: Any, group: ProcessGroup, path: str | None) -> bool:
    """Call a model's own `fully_shard`, and return whether that has sharded it.

    The method cannot know that weights may wait off the device, so it gets them all there.
    """
    if any(map(lacks_main_copy, model.parameters())):
        raise UnsupportedError(
            "A model that shards itself must be in fp32, with FSDP's mixed precision. Drop --bf16."
        )
    materialize(model.parameters(), group)
    share_buffers(model, group)
    return model.fully_shard(group, path)


def stop_accumulation_fusion(*holders: Any) -> None:
    """Turn gradient accumulation fusion off in configs, arguments or layers, with a notice."""
    for holder in holders:
        if getattr(holder, "gradient_accumulation_fusion", False):
            notice("FSDP owns the gradients, so gradient accumulation fusion is off.")
            holder.gradient_accumulation_fusion = False

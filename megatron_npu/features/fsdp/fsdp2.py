"""Shard a model in place with FSDP2's `fully_shard`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, fsdp
from torch.distributed.device_mesh import DeviceMesh

from megatron_npu.features.fsdp import units
from megatron_npu.features.fsdp.mesh import device_mesh
from megatron_npu.features.fsdp.recompute import recompute
from megatron_npu.features.fsdp.settings import Settings

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


def shard(
    model: nn.Module,
    config: TransformerConfig,
    group: ProcessGroup,
    settings: Settings,
    further_units: Iterable[type],
) -> units.Sharded:
    """Shard each of the model's units and then the model, and set up recomputation and prefetch."""
    replicates = settings.sharding_size not in (None, group.size())
    mesh = device_mesh(group, settings.sharding_size if replicates else None)
    if settings.sub_modules_to_wrap:
        chosen = settings.modules("sub_modules_to_wrap", model)
    else:
        chosen = units.default_units(model, further_units)
    whole = units.whole_parameters(model, config, settings.modules("ignored_modules", model))
    for module in settings.modules("recompute_modules", model):
        recompute(module)

    units.announce_precision(settings.param_dtype, config)
    sharded: list[Any] = []
    for unit in units.ready_to_shard(model, chosen, whole, group):
        if settings.param_dtype and settings.cast_forward_inputs and unit is not model:
            units.cast_inputs(unit, settings.param_dtype)
        sharded.append(fsdp.fully_shard(unit, **_policies(config, settings, mesh, whole)))

    recomputes = bool(settings.recompute_modules or config.recompute_granularity)
    # Left to itself, FSDP would prefetch by an order that recomputation disturbs.
    backward = max(settings.num_to_backward_prefetch, int(recomputes))
    inner = sharded[:-1]  # the last is the model itself
    for index, unit in enumerate(inner):
        if 0 < settings.num_to_forward_prefetch < len(inner):
            unit.set_modules_to_forward_prefetch(
                inner[index + 1 :][: settings.num_to_forward_prefetch]
            )
        if backward:
            unit.set_modules_to_backward_prefetch(inner[:index][::-1][:backward])
    return units.Sharded(model, mesh, whole)


def _policies(
    config: TransformerConfig, settings: Settings, mesh: DeviceMesh, whole: list[Tensor]
) -> dict[str, Any]:
    """Return the keywords of `fully_shard` that the settings amount to."""
    own_dtype = torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else torch.float32
    precision = fsdp.MixedPrecisionPolicy(
        settings.param_dtype or own_dtype,
        settings.reduce_dtype,
        settings.output_dtype,
        cast_forward_inputs=False,
    )
    reshard = settings.reshard_after_forward
    policies = {"mesh": mesh, "mp_policy": precision, "reshard_after_forward": reshard}
    if reshard is None or (reshard is not True and reshard == mesh.shape[-1]):
        policies["reshard_after_forward"] = True
    if settings.offload_to_cpu:
        pins = settings.pin_memory and mesh.device_type != "cpu"
        policies["offload_policy"] = fsdp.CPUOffloadPolicy(pins)
    if whole:  # torch has this from 2.7
        policies["ignored_params"] = set(whole)
    return policies

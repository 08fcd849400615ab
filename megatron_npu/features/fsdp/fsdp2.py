"""Shard a model in place with `fully_shard`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp

from megatron_npu.features.fsdp import units
from megatron_npu.features.fsdp.mesh import device_mesh
from megatron_npu.features.fsdp.recompute import recompute
from megatron_npu.features.fsdp.settings import Settings


def shard(
    model: nn.Module, config: Any, group: Any, settings: Settings, further_units: Iterable[type]
) -> units.Sharded:
    replicates = settings.sharding_size not in (None, group.size())
    mesh = device_mesh(group, settings.sharding_size if replicates else None)
    chosen = settings.modules("sub_modules_to_wrap", model)
    chosen = chosen if settings.sub_modules_to_wrap else units.default_units(model, further_units)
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
    for index, unit in enumerate(inner := sharded[:-1]):
        if 0 < settings.num_to_forward_prefetch < len(inner):
            unit.set_modules_to_forward_prefetch(
                inner[index + 1 :][: settings.num_to_forward_prefetch]
            )
        if backward:
            unit.set_modules_to_backward_prefetch(inner[:index][::-1][:backward])
    return units.Sharded(model, mesh, whole)


def _policies(config: Any, settings: Settings, mesh: Any, whole: list[Any]) -> dict[str, Any]:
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
        policies["ignored_params"] = {*whole}
    return policies

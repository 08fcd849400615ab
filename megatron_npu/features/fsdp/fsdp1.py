"""Shard a model with FSDP1's `FullyShardedDataParallel`, keeping its original parameters."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed import ProcessGroup, fsdp

from megatron_npu.features.fsdp import units
from megatron_npu.features.fsdp.mesh import device_mesh
from megatron_npu.features.fsdp.settings import DTYPES

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


_STRATEGIES = {
    "fsdp": fsdp.ShardingStrategy.FULL_SHARD,
    "sdp": fsdp.ShardingStrategy.SHARD_GRAD_OP,
    "no": fsdp.ShardingStrategy.NO_SHARD,
    "hybrid": fsdp.ShardingStrategy.HYBRID_SHARD,
    "hybrid_zero2": fsdp.ShardingStrategy._HYBRID_SHARD_ZERO2,
}
_DTYPES = DTYPES | {"tf32": torch.float32}


def shard(model: nn.Module, config: TransformerConfig, group: ProcessGroup) -> units.Sharded:
    """Wrap each of the model's units and then the model, as `config.use_fsdp1` says."""
    settings = config.use_fsdp1
    node = min(int(os.environ.get("LOCAL_WORLD_SIZE", group.size())), group.size())
    sizes = {"no": 1, "hybrid": node, "hybrid_zero2": node}
    mesh = device_mesh(group, sizes.get(settings["sharding_strategy"]))
    # Told to shard over one rank, FSDP would stop summing over the replicas too.
    is_whole = mesh.ndim == 2 and mesh.shape[1] == 1
    chosen, unlisted = _units(model)
    whole = units.whole_parameters(model, config, unlisted)
    dtype = _DTYPES[settings["param_dtype"]]
    units.announce_precision(dtype, config)
    how = {
        "device_mesh": mesh["Replicate"] if is_whole else mesh,
        "sharding_strategy": _STRATEGIES["no" if is_whole else settings["sharding_strategy"]],
        "mixed_precision": fsdp.MixedPrecision(
            dtype, _DTYPES[settings["reduce_dtype"]], cast_root_forward_inputs=False
        ),
        "forward_prefetch": settings["forward_prefetch"],
        "backward_prefetch": fsdp.BackwardPrefetch[settings["backward_prefetch"].upper()],
        "device_id": torch.empty(0, device="cuda").device,
        "ignored_states": whole,
        "use_orig_params": True,
    }
    paths = {module: path for path, module in model.named_modules()}
    for unit in units.ready_to_shard(model, chosen, whole, group):
        wrapped = fsdp.FullyShardedDataParallel(unit, **how)
        if unit is not model:
            if dtype != torch.float32:
                units.cast_inputs(unit, dtype)
            model.set_submodule(paths[unit], wrapped)
    fsdp.FullyShardedDataParallel.set_state_dict_type(
        wrapped, fsdp.StateDictType.SHARDED_STATE_DICT
    )
    # The model's own method would bypass the wrapper.
    vars(wrapped)["state_dict_for_save_checkpoint"] = wrapped.state_dict
    return units.Sharded(wrapped, mesh, whole)


def _units(model: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return the modules to wrap, and the children to leave whole."""
    if not hasattr(model, "get_fsdp_wrap_module_list"):
        return units.default_units(model), []
    listed = dict(model.get_fsdp_wrap_module_list())
    chosen = [unit for name, inner in listed.items() for unit in (*inner, getattr(model, name))]
    return chosen, [child for name, child in model.named_children() if name not in listed]

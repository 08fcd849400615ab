"""The distributed optimizer, which runs our Adam and loads only state that fits the model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_npu import compat
from megatron_npu.core.extensions.transformer_engine.layers import transformer_impl
from megatron_npu.errors import CheckpointError
from megatron_npu.features import optimizer_instances, param_gather
from megatron_npu.features.offload.precision_aware import MAIN, PrecisionAwareAdam
from megatron_npu.features.optimizer_state import (
    POSITIONAL_FORMATS,
    has_grouped_experts,
    read_record,
    refuse_other_experts,
    refuse_other_order,
    write_record,
)
from megatron_npu.ops import flat
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.stubs.adam import FusedAdam

if TYPE_CHECKING:
    from megatron.core.optimizer import DistributedOptimizer


# The settings that tell one parameter group from another.
_GROUP_KEYS = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")
_CLASS_KEYS = ("cpu_optimizer_cls", "gpu_optimizer_cls")


def optimizer_init(
    original: Callable[..., None], self: DistributedOptimizer, *args: Any, **kwargs: Any
) -> None:
    """Build the optimizer, and note each weight's real place in its group: fp32 ones come first."""
    original(self, *args, **kwargs)
    for index, in_fp32 in enumerate(getattr(self, "model_fp32_groups", ())):
        for place, param in enumerate([*in_fp32, *self.model_float16_groups[index]]):
            self.model_param_group_index_map[param] = index, place


def step_with_ready_grads(
    original: Callable[..., bool], self: DistributedOptimizer, *args: Any, **kwargs: Any
) -> bool:
    """Take a step, and all-gather only the kind of parameters that this optimizer holds."""
    kinds = {param_gather.kind_of(buffer.params) for buffer in getattr(self, "buffers", None) or ()}
    with param_gather.only(kinds.pop() if len(kinds) == 1 else None):
        return original(self, *args, **kwargs)


def get_grad_stats_parallel_group(self: DistributedOptimizer) -> ProcessGroup | None:
    """Return the ranks over which the gradient norm is summed."""
    return optimizer_instances.ranks_of_this_instance()


def copy_main_params_to_model_params(
    original: Callable[[Any], None], self: DistributedOptimizer
) -> None:
    """Copy the fp32 main weights to the 16-bit ones, the small ones together."""
    # The shards are views of the model's weights, so in fp32 there is nothing to copy.
    mains = getattr(self, "shard_fp32_from_float16_groups", None)
    if mains is None or type(self.optimizer) is not FusedAdam:  # FSDP, a stub, or no main copies
        original(self)
        return
    for shards, main_shards in zip(self.shard_float16_groups, mains, strict=True):
        flat.copy_(shards, main_shards)


def copy_model_params_to_main_params(
    original: Callable[..., None], self: DistributedOptimizer, state_dict: Any = None
) -> None:
    """Take up the model's weights, or finer ones from a state dict, also where Adam holds them."""
    if not isinstance(self.optimizer, PrecisionAwareAdam):
        original(self) if state_dict is None else original(self, state_dict)
        return
    self.optimizer.reload_main_weights()
    if state_dict is not None:
        saved = self._build_model_param_to_state_dict_param_map(state_dict)
        for param, shard in shards_of_16_bit_weights(self):
            own = self._get_model_param_range_map(param)["param"]
            self.optimizer.set_scaled_state(shard, MAIN, saved[param].view(-1)[own.start : own.end])


def shards_of_16_bit_weights(optimizer: DistributedOptimizer) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each 16-bit weight of which this rank updates a part, and that part."""
    groups = optimizer.model_float16_groups, optimizer.shard_float16_groups
    return zip(*(itertools.chain(*each) for each in groups), strict=True)


def get_main_param_and_states(
    original: Callable[..., Any], self: DistributedOptimizer, model_param: Tensor
) -> Any:
    """A checkpoint can be due before any step has succeeded, as in fp16."""
    _create_held_state(self)
    return original(self, model_param)


def _create_held_state(optimizer: DistributedOptimizer) -> None:
    if isinstance(optimizer.optimizer, PrecisionAwareAdam):
        optimizer.optimizer.create_state(())


def state_dict(
    original: Callable[[Any], dict[str, Any]], self: DistributedOptimizer
) -> dict[str, Any]:
    """Return the state, with a record of the kind of layers that it is for."""
    state = original(self)
    if self.config.optimizer_cpu_offload:  # a checkpoint that holds classes does not load safely
        for group, name in itertools.product(state["optimizer"]["param_groups"], _CLASS_KEYS):
            group.pop(name, None)
    write_record(state, transformer_impl(self.model_chunks), has_grouped_experts(self.model_chunks))
    return state


def load_state_dict(
    original: Callable[..., None], self: DistributedOptimizer, state_dict: dict[str, Any]
) -> None:
    """Load the state, after checking that each part of it will reach the right parameter."""
    if compat.LOADS_PARAM_GROUPS_BY_POSITION:
        state_dict = _with_groups_in_our_order(self, state_dict)
    record = read_record(state_dict)
    if state_dict.get("param_state_sharding_type") in POSITIONAL_FORMATS:
        refuse_other_order(record.get("transformer_impl"), transformer_impl(self.model_chunks))
        refuse_other_experts(record.get("grouped_experts"), has_grouped_experts(self.model_chunks))
    _create_held_state(self)  # or Megatron would, in fp32 on the device
    original(self, state_dict)


def set_main_param_and_states(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Load a shard outside autograd, because in fp32 it is a view of its parameter."""
    with torch.no_grad():
        original(*args, **kwargs)


def load_parameter_state_from_dp_reshardable(
    original: Callable[..., None], self: DistributedOptimizer, state_dict: dict[Any, Any]
) -> None:
    """Put back the buckets of which this rank has only padding, since loading drops empty lists."""
    for index, by_dtype in enumerate(self.gbuf_ranges):
        for dtype, buckets in by_dtype.items():
            has_state = [bool(bucket["param_map"]) for bucket in buckets]
            if any(has_state):
                loaded = filter(None, state_dict[index][dtype])
                state_dict[index][dtype] = [next(loaded) if has else [] for has in has_state]
    original(self, state_dict)


def _with_groups_in_our_order(
    optimizer: DistributedOptimizer, state_dict: dict[str, Any]
) -> dict[str, Any]:
    """Reorder the saved parameter groups, so that none gets another's weight decay."""
    saved_groups = state_dict.get("optimizer", {}).get("param_groups", ())
    saved = {_identity(group): group for group in saved_groups}
    wanted = [_identity(group) for group in optimizer.optimizer.param_groups]
    if missing := [identity for identity in wanted if identity not in saved]:
        group = dict(zip(_GROUP_KEYS, missing[0], strict=True))
        raise CheckpointError(
            f"The checkpoint has no parameter group with {group}. Resume with the settings that "
            "saved it, or pass --no-load-optim."
        )
    groups = [saved[identity] for identity in wanted]
    return {**state_dict, "optimizer": {**state_dict["optimizer"], "param_groups": groups}}


def _identity(group: dict[str, Any]) -> tuple[Any, ...]:
    # NeMo renames some of the keys.
    names = [key if key in group else f"pre_{key}" for key in _GROUP_KEYS]
    if absent := [key for key, name in zip(_GROUP_KEYS, names, strict=True) if name not in group]:
        raise CheckpointError(f"A parameter group lacks {absent[0]}. Pass --no-load-optim.")
    return tuple(group[name] for name in names)


def patch(patcher: Patcher) -> None:
    module = "megatron.core.optimizer.distrib_optimizer"
    optimizer = f"{module}.DistributedOptimizer"
    patcher.supply(
        module,
        {"Adam": FusedAdam, "HAVE_APEX_OR_TE": True},
        if_used={"USING_TE_OPTIMIZER": True},
        why="The distributed optimizer saves and resumes our Adam as it does TE's",
    )
    patcher.wrap(
        f"{optimizer}.__init__",
        optimizer_init,
        why="With both fp32 and 16-bit weights, a checkpoint would hold another weight's state",
        releases=Releases(before="0.20"),
    )
    patcher.replace(
        f"{optimizer}.get_grad_stats_parallel_group",
        get_grad_stats_parallel_group,
        why="The gradient norm would count each gradient once for each instance of the optimizer",
        releases=compat.OPTIMIZER_INSTANCES_LACK_GROUPS,
    )
    patcher.wrap(
        f"{optimizer}.step_with_ready_grads",
        step_with_ready_grads,
        why="The dense and the expert optimizer would each gather every bucket",
    )
    patcher.wrap(
        f"{optimizer}._copy_main_params_to_model_params",
        copy_main_params_to_model_params,
        why="Small weights are copied from their main copies together",
    )
    patcher.wrap(
        f"{optimizer}._copy_model_params_to_main_params",
        copy_model_params_to_main_params,
        why="The precision-aware optimizer would go on from the weights that were replaced",
    )
    patcher.wrap(
        f"{optimizer}._get_main_param_and_optimizer_states",
        get_main_param_and_states,
        why="The precision-aware optimizer fails to save before its first update",
    )
    patcher.wrap(
        f"{optimizer}.state_dict", state_dict, why="Optimizer state records the kind of its layers"
    )
    patcher.wrap(
        f"{optimizer}.load_state_dict",
        load_state_dict,
        why="Optimizer state loads only into layers and parameter groups that match it",
    )
    patcher.wrap(
        f"{optimizer}.load_parameter_state_from_dp_reshardable",
        load_parameter_state_from_dp_reshardable,
        why="After a bucket of which it has only padding, a rank would load the next one's state",
        releases=Releases(since="0.21"),
    )
    patcher.wrap(
        f"{optimizer}._set_main_param_and_optimizer_states",
        set_main_param_and_states,
        why="In fp32 a shard is a view of its parameter, and loading it fails in autograd",
    )

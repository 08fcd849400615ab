"""A step's statistics for the log: with no needless trip to the device, and over FSDP's shards."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate

from megatron_npu import backends
from megatron_npu.backends.redirect import CAPABILITY
from megatron_npu.core.distributed.torch_fully_sharded_data_parallel import (
    TorchFullyShardedDataParallel,
)
from megatron_npu.features.fsdp.mesh import shard_group
from megatron_npu.patching import Patcher
from megatron_npu.stubs.multi_tensor import local_norm


def _is_alone(group: Any = None) -> bool:
    return (parallel_state.get_model_parallel_group() if group is None else group).size() == 1


def logical_and(original: Callable[..., bool], input: Any, *args: Any, **kwargs: Any) -> bool:
    return input is True if _is_alone(*args, **kwargs) else original(input, *args, **kwargs)


def reduce_max(original: Callable[..., Any], stat: Any, *args: Any, **kwargs: Any) -> float | None:
    if _is_alone(*args, **kwargs):
        return None if stat is None else float(stat)
    return original(stat, *args, **kwargs)


def params_norm(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    chunk = model[0] if isinstance(model, list) else model
    if not isinstance(chunk, TorchFullyShardedDataParallel):
        return original(model, *args, **kwargs)
    counted = filter(param_is_not_tensor_parallel_duplicate, chunk.parameters())
    square = local_norm(p for p in counted if not getattr(p, "shared", False)).detach() ** 2
    torch.distributed.all_reduce(square, group=shard_group(chunk.device_mesh))
    torch.distributed.all_reduce(square, group=parallel_state.get_tensor_model_parallel_group())
    return square.item() ** 0.5


def get_device_arch_version(original: Callable[[], int]) -> int:
    """The GPU generation by which Megatron gates its features."""
    return original() if backends.activate().name == "cuda" else CAPABILITY[0]


def patch_utils(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.utils.get_device_arch_version",
        get_device_arch_version,
        why="NPUs have no CUDA capability",
    )
    patcher.wrap(
        "megatron.training.utils.calc_params_l2_norm",
        params_norm,
        why="Under FSDP --log-params-norm would show one shard's",
    )
    why = "No trip to the device for a group of one rank"
    module = "megatron.training.utils"
    patcher.wrap(f"{module}.logical_and_across_model_parallel_group", logical_and, why=why)
    patcher.wrap(f"{module}.reduce_max_stat_across_model_parallel_group", reduce_max, why=why)

"""A rank that holds the whole model need not ask the device what it knows already."""

from collections.abc import Callable
from typing import Any

from megatron.core import parallel_state

from megatron_npu.patching import Patcher


def _is_alone(group: Any = None) -> bool:
    return (parallel_state.get_model_parallel_group() if group is None else group).size() == 1


def logical_and(original: Callable[..., bool], input: Any, *args: Any, **kwargs: Any) -> bool:
    return input is True if _is_alone(*args, **kwargs) else original(input, *args, **kwargs)


def reduce_max(original: Callable[..., Any], stat: Any, *args: Any, **kwargs: Any) -> float | None:
    if _is_alone(*args, **kwargs):
        return None if stat is None else float(stat)
    return original(stat, *args, **kwargs)


def patch_step_statistics(patcher: Patcher) -> None:
    why = "No trip to the device for a group of one rank"
    module = "megatron.training.utils"
    patcher.wrap(f"{module}.logical_and_across_model_parallel_group", logical_and, why=why)
    patcher.wrap(f"{module}.reduce_max_stat_across_model_parallel_group", reduce_max, why=why)

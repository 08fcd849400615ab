"""Guard checkpoints that stock Megatron saved, which record their layers only in `args`."""

from collections.abc import Callable
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values

from megatron_npu.core.optimizer.distrib_optimizer import POSITIONAL_FORMATS, refuse_other_order
from megatron_npu.patching import Patcher


def load_base_checkpoint(
    original: Callable[..., Any], load_dir: Any, args: Any = None, *rest: Any, **kwargs: Any
) -> Any:
    result = original(load_dir, args, *rest, **kwargs)
    asked_for = kwargs.get("sharded_state_dict") or {}
    entries = nested_values(asked_for.get("optimizer") or {})
    is_positional = any(isinstance(entry, str) and entry in POSITIONAL_FORMATS for entry in entries)
    if is_positional and result[0]:
        saved_impl = getattr(result[0].get("args"), "transformer_impl", None)
        refuse_other_order(saved_impl, getattr(args, "transformer_impl", None))
    return result


def patch_checkpointing(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.checkpointing._load_base_checkpoint",
        load_base_checkpoint,
        why="Optimizer state saved by position loads only into layers of the same order",
    )

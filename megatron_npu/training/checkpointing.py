"""The `args` in a checkpoint: keep them loadable, and refuse what they show would not fit."""

import copyreg
import sys
from collections.abc import Callable
from signal import Signals
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.transformer.moe import experts

from megatron_npu.core.optimizer.distrib_optimizer import (
    POSITIONAL_FORMATS,
    refuse_other_experts,
    refuse_other_order,
)
from megatron_npu.errors import CheckpointError
from megatron_npu.patching import Patcher
from megatron_npu.training.legacy_flags import refuse_what_stock_ignored


def load_base_checkpoint(
    original: Callable[..., Any], load_dir: Any, args: Any = None, *rest: Any, **kwargs: Any
) -> Any:
    result = original(load_dir, args, *rest, **kwargs)
    is_a_peek = rest[0] if rest else kwargs.get("rank0")
    if result[0] and not is_a_peek and getattr(result[3], "name", None) == "LEGACY":
        _refuse_other_stages(result[0].get("args"), args)
        refuse_what_stock_ignored(result[0].get("args"), args)
    asked_for = kwargs.get("sharded_state_dict") or {}
    entries = nested_values(asked_for.get("optimizer") or {})
    is_positional = any(isinstance(entry, str) and entry in POSITIONAL_FORMATS for entry in entries)
    if is_positional and result[0]:
        both = result[0].get("args"), args
        refuse_other_order(*(getattr(side, "transformer_impl", None) for side in both))
        refuse_other_experts(*map(_asks_for_grouped_experts, both))
    return result


def _asks_for_grouped_experts(args: Any) -> bool | None:
    if not getattr(args, "num_experts", None):
        return None
    # From 0.17 local layers have sequential experts, whatever is asked.
    can_group = args.transformer_impl != "local" or hasattr(experts, "GroupedMLP")
    return can_group and args.moe_grouped_gemm


def _refuse_other_stages(saved_args: Any, args: Any) -> None:
    """A torch-format file numbers its layers within its stage."""
    saved = getattr(saved_args, "num_layer_list", None)
    if saved_args and args and saved != getattr(args, "num_layer_list", None):
        remedy = f"Pass --num-layer-list {','.join(map(str, saved))}" if saved else "Drop that flag"
        raise CheckpointError(
            f"This torch-format checkpoint was saved with another --num-layer-list. {remedy}; only "
            "torch_dist checkpoints load under other stages."
        )


def _pickle_signals_by_value(patcher: Patcher) -> None:
    """As later Pythons do. The saved `args` hold one, and `torch.load` allows only its class."""
    if sys.version_info < (3, 11):
        copyreg.pickle(Signals, lambda signal: (Signals, (signal.value,)))
        patcher.on_undo(lambda: copyreg.dispatch_table.pop(Signals))


def patch_checkpointing(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.checkpointing._load_base_checkpoint",
        load_base_checkpoint,
        why="State saved by position loads only into the same layers and stages",
    )
    patcher.apply(
        "megatron.training.checkpointing",
        "add",
        lambda: _pickle_signals_by_value(patcher),
        why="On Python 3.10 a torch-format file would hold a signal in a form that fails to load",
    )

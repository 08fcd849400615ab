"""Saving and loading: all of the model's arguments, adapters alone, and only what fits."""

import copyreg
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from signal import Signals
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values

from megatron_npu import compat
from megatron_npu.checkpoints import saved_arguments
from megatron_npu.features.fsdp import checkpointing as torch_dcp
from megatron_npu.features.lora.checkpointing import saving_only_adapters
from megatron_npu.features.optimizer_state import (
    POSITIONAL_FORMATS,
    refuse_other_experts,
    refuse_other_order,
)
from megatron_npu.patching import Patcher
from megatron_npu.settings.options import get, parsed_arguments


def load_args_from_checkpoint(
    original: Callable[..., Any], args: Namespace, load_arg: str = "load", *rest: Any, **kwargs: Any
) -> Any:
    given = dict(vars(args))
    result = original(args, load_arg, *rest, **kwargs)
    if isinstance(result, tuple):  # otherwise there is no checkpoint yet
        saved_arguments.restore(args, given, result[1], Path(getattr(args, load_arg)))
    return result


def generate_state_dict(
    original: Callable[..., Any], args: Namespace, model: list[Any], *rest: Any, **kwargs: Any
) -> Any:
    with saving_only_adapters(model if get(args, "lora_target_modules") else []):
        return original(args, model, *rest, **kwargs)


def load_checkpoint(
    original: Callable[..., Any],
    ddp_model: list[Any],
    optimizer: Any,
    opt_param_scheduler: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if parsed_arguments().ckpt_format == "torch_dcp":
        optimizer = optimizer or torch_dcp.ABSENT
        opt_param_scheduler = opt_param_scheduler or torch_dcp.ABSENT
    return original(ddp_model, optimizer, opt_param_scheduler, *args, **kwargs)


def load_base_checkpoint(
    original: Callable[..., Any],
    load_dir: str | None,
    args: Any = None,
    rank0: bool = False,
    sharded_state_dict: dict[str, Any] | None = None,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    """Read a checkpoint, and refuse it if it would load into the wrong places.

    With `rank0` Megatron only looks at the saved arguments.
    """
    if sharded_state_dict and args.ckpt_format == "torch_dcp":
        torch_dcp.ask_for_what_is_there(sharded_state_dict, load_dir, args)
    result = original(load_dir, args, rank0, sharded_state_dict, *rest, **kwargs)
    state, kind = result[0], result[3]
    if not state:
        return result
    saved = state.get("args")
    if not rank0 and getattr(kind, "name", None) == "LEGACY":  # Megatron's name for torch files
        saved_arguments.refuse_other_stages(saved, args)
        saved_arguments.refuse_what_upstream_ignored(saved, args)
    if _asks_for_state_by_position(sharded_state_dict or {}):
        refuse_other_order(get(saved, "transformer_impl"), get(args, "transformer_impl"))
        refuse_other_experts(_has_grouped_experts(saved), _has_grouped_experts(args))
    return result


def _asks_for_state_by_position(wanted: dict[str, Any]) -> bool:
    entries = nested_values(wanted.get("optimizer") or {})
    return any(isinstance(entry, str) and entry in POSITIONAL_FORMATS for entry in entries)


def _has_grouped_experts(args: Any) -> bool | None:
    if not get(args, "num_experts"):
        return None
    can_group = args.transformer_impl != "local" or bool(compat.LOCAL_LAYERS_GROUP_EXPERTS)
    return can_group and args.moe_grouped_gemm


def _pickle_signals_by_value(patcher: Patcher) -> None:
    """As later Pythons do. The saved `args` hold one, and `torch.load` allows only its class."""
    if sys.version_info < (3, 11):
        copyreg.pickle(Signals, lambda signal: (Signals, (signal.value,)))
        patcher.on_undo(lambda: copyreg.dispatch_table.pop(Signals))


def patch_checkpointing(patcher: Patcher) -> None:
    module = "megatron.training.checkpointing"
    patcher.wrap(
        f"{module}.load_args_from_checkpoint",
        load_args_from_checkpoint,
        why="--use-checkpoint-args drops the norm's epsilon, RoPE scaling and more",
    )
    patcher.wrap(
        f"{module}.generate_state_dict",
        generate_state_dict,
        why="With LoRA a checkpoint holds only the adapters",
    )
    patcher.wrap(
        f"{module}.load_checkpoint",
        load_checkpoint,
        why="A torch_dcp checkpoint loads with or without the optimizer and the random states",
    )
    patcher.wrap(
        f"{module}._load_base_checkpoint",
        load_base_checkpoint,
        why="State saved by position loads only into the same layers and stages",
    )
    patcher.apply(
        module,
        "add",
        lambda: _pickle_signals_by_value(patcher),
        why="On Python 3.10 a torch-format file would hold a signal in a form that fails to load",
    )

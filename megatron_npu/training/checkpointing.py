"""Saving and loading: all of the model's arguments, adapters alone, and only what fits."""

import functools
import importlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import nested_values

from megatron_npu import compat
from megatron_npu.checkpoints import saved_arguments, source
from megatron_npu.checkpoints.failures import explaining_a_full_disk, explaining_damage
from megatron_npu.checkpoints.formats.torch_dist import TRACKER, is_tracked, tracked
from megatron_npu.checkpoints.huggingface.reader import has_config, holds_model
from megatron_npu.errors import CheckpointError
from megatron_npu.features.fsdp import checkpointing as torch_dcp
from megatron_npu.features.lora.checkpointing import saving_only_adapters
from megatron_npu.features.optimizer_state import (
    POSITIONAL_FORMATS,
    refuse_other_experts,
    refuse_other_order,
)
from megatron_npu.files import atomic_write
from megatron_npu.patching import Patcher, holding, shadowing
from megatron_npu.settings.options import get, parsed_arguments

_step_being_loaded: ContextVar[int | None] = ContextVar("step_being_loaded", default=None)


def load_args_from_checkpoint(
    original: Callable[..., Any], args: Namespace, load_arg: str = "load", *rest: Any, **kwargs: Any
) -> Any:
    # The flags stay as they were given, until the source of the weights is settled.
    where = {name: getattr(args, name) for name in ("load", "pretrained_checkpoint", "ckpt_step")}
    with shadowing(args, **where):
        if get(args, "lora_load"):  # --ckpt-step is the adapter's, and this is its base
            args.ckpt_step = None
        source.locate(args)
        return _restore_arguments(original, args, load_arg, *rest, **kwargs)


def _restore_arguments(
    original: Callable[..., Any], args: Namespace, load_arg: str, *rest: Any, **kwargs: Any
) -> Any:
    has_run = is_tracked(args.load)
    is_for_the_start = has_run and load_arg == "pretrained_checkpoint"
    if is_for_the_start and (args.ckpt_step or has_config(args.pretrained_checkpoint)):
        return args  # Megatron asks again, for the run that is resumed
    if holds_model(args.load):
        load_arg = "load"
    elif load_arg == "load" and not has_run and get(args, "pretrained_checkpoint"):
        load_arg = "pretrained_checkpoint"  # which older releases never ask for
    if not has_run and has_config(folder := getattr(args, load_arg)):
        saved_arguments.restore_from_hugging_face(args, Path(folder))
        return args
    given = dict(vars(args))
    result = original(args, load_arg, *rest, **kwargs)
    if isinstance(result, tuple):  # otherwise there is no checkpoint yet
        saved_arguments.restore(args, given, result[1], Path(getattr(args, load_arg)))
    return result


def generate_state_dict(
    original: Callable[..., Any], args: Namespace, model: list[Any], *rest: Any, **kwargs: Any
) -> Any:
    with saving_only_adapters(model if get(args, "lora_target_modules") else []):
        state = original(args, model, *rest, **kwargs)
    if args.ckpt_format == "torch_dcp":
        torch_dcp.keep_tensor_ranks_apart(state)
    return state


def save_checkpoint(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with explaining_a_full_disk(get(parsed_arguments(), "save") or "."):
        return original(*args, **kwargs)


def opening(
    original: Callable[..., Any], path: str, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    """Open a file. The tracker is replaced in one step, so that no kill leaves it empty."""
    if mode == "w" and Path(path).name == TRACKER and "://" not in str(path):
        return atomic_write(Path(path), mode)
    return original(path, mode, *args, **kwargs)


def read_metadata(original: Callable[[str], tuple[int, bool]], tracker_filename: str) -> Any:
    """Read a tracker. While a checkpoint loads, answer with the iteration of --ckpt-step.

    Megatron asks again for the torch format's distributed optimizer, and would take the latest.
    """
    iteration, is_release = original(tracker_filename)
    step = _step_being_loaded.get()
    return (step, False) if step else (iteration, is_release)


def load_checkpoint(
    original: Callable[..., Any],
    ddp_model: list[Any],
    optimizer: Any,
    opt_param_scheduler: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (flags := parsed_arguments()) is None:  # the caller keeps the arguments somewhere else
        return original(ddp_model, optimizer, opt_param_scheduler, *args, **kwargs)
    if flags.ckpt_format == "torch_dcp":
        optimizer = optimizer or torch_dcp.ABSENT
        opt_param_scheduler = opt_param_scheduler or torch_dcp.ABSENT
    step = (
        None if get(flags, "non_persistent_ckpt_type") else kwargs.get("ckpt_step", flags.ckpt_step)
    )
    with holding(_step_being_loaded, step), _failing_loudly(flags):
        return original(ddp_model, optimizer, opt_param_scheduler, *args, **kwargs)


@contextmanager
def _failing_loudly(args: Namespace) -> Iterator[None]:
    """Megatron ends with the status 0 when it cannot load, which a scheduler takes for success."""
    try:
        yield
    except SystemExit as error:
        is_asked_for = args.exit_on_missing_checkpoint and not is_tracked(args.load)
        if error.code or is_asked_for:
            raise
        raise CheckpointError(
            f"Megatron could not load {args.load or args.pretrained_checkpoint}. The last lines "
            "that it printed say why."
        ) from None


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
    with ExitStack() as stack:
        stack.enter_context(_failing_loudly(args))
        if load_dir and is_tracked(load_dir):
            folder = tracked(Path(load_dir), args.ckpt_step)
            stack.enter_context(explaining_damage(folder))
            if sharded_state_dict and args.ckpt_format == "torch_dcp":
                stack.enter_context(torch_dcp.as_it_is_saved(sharded_state_dict, folder, args))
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


def _write_the_tracker_atomically(patcher: Patcher, module_name: str) -> None:
    module = importlib.import_module(module_name)
    owner, name = compat.opener_of_trackers(module)
    patcher.assign(owner, name, functools.partial(opening, getattr(owner, name, open)))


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
        f"{module}.save_checkpoint",
        save_checkpoint,
        why="PyTorch reports a full disk as an unexpected position",
    )
    patcher.apply(
        f"{module}.open",
        "wrap",
        lambda: _write_the_tracker_atomically(patcher, module),
        why="A run that is killed as it writes the tracker would leave it empty",
    )
    patcher.wrap(
        f"{module}.read_metadata",
        read_metadata,
        why="With --ckpt-step, the torch format would load the latest iteration's optimizer",
    )
    patcher.wrap(
        f"{module}.load_checkpoint",
        load_checkpoint,
        why="A torch_dcp checkpoint loads without an optimizer, and a failed load is an error",
    )
    patcher.wrap(
        f"{module}._load_base_checkpoint",
        load_base_checkpoint,
        why="State saved by position loads only into the same layers and stages",
    )

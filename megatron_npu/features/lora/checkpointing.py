"""Training with LoRA loads the base model once, and saves and resumes the adapters alone."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_npu.checkpoints.formats.adapter import Adapter, read_adapter
from megatron_npu.checkpoints.formats.torch_dist import TRACKER, Reader, is_checkpoint, tracked
from megatron_npu.checkpoints.formats.torch_file import Files, holds_files
from megatron_npu.errors import CheckpointError, OptionError, UnsupportedError
from megatron_npu.features.lora.models import is_adapter
from megatron_npu.patching import Patcher, shadowing
from megatron_npu.settings import options


def check_lora_flags(args: Any) -> None:
    """Afterwards `lora_base` names the base model, and `load` the adapter if there is one."""
    targets = options.value(args, "lora_target_modules")
    args.lora_target_modules = options.OPTIONS["lora_target_modules"].check(targets)
    if options.value(args, "lora_modules_to_save"):
        raise UnsupportedError(
            "--lora-modules-to-save is not supported: only adapters are trained."
        )
    load, named = getattr(args, "load", None), options.value(args, "lora_load")
    if (adapter := read_adapter(named or load)) is None and named:
        raise OptionError(f"--lora-load {named} has no adapter.json. Name a LoRA run's --save.")
    if adapter and (named or is_checkpoint(Path(load or ""))):
        _adopt(args, adapter, named or load)
    if not options.value(args, "lora_target_modules"):
        if (saved := read_adapter(getattr(args, "save", None))) is not None:
            raise OptionError(
                f"--save {args.save} is for an adapter of {saved.base}. Name another."
            )
        return
    holds_base = load and is_checkpoint(Path(load)) and not read_adapter(load)
    base = load if holds_base else args.pretrained_checkpoint or (adapter and adapter.base)
    args.load, args.pretrained_checkpoint = named or (None if holds_base else load), None
    if base:
        _take_base(args, Path(base), adapter if args.load else None)
    elif args.save or load:
        raise OptionError("LoRA needs a base model: name its checkpoint with --load.")
    is_taken = args.save and Path(args.save, TRACKER).exists()
    if is_taken and not (adapter and Path(args.save).resolve() == Path(args.load).resolve()):
        raise OptionError(
            f"--save {args.save} holds another model. Name a new folder, or resume it with --load."
        )


def _take_base(args: Any, path: Path, resumed: Adapter | None) -> None:
    if read_adapter(path):
        raise OptionError(f"{path} is an adapter, and no base. Merge it: convert --merge.")
    step = None
    if args.load is None:  # then the step is the base's
        step, args.ckpt_step = args.ckpt_step, None
    folder = tracked(path, step)
    is_legacy = getattr(args, "use_legacy_models", False) and holds_files(folder)
    base = Files(folder) if is_legacy else Reader(folder)
    if resumed and is_checkpoint(Path(args.load)):
        resumed.check_base(base)
    args.lora_base, args.lora_base_fingerprint = str(base.folder.resolve()), base.fingerprint()


def _adopt(args: Any, adapter: Adapter, folder: Any) -> None:
    for name, saved in adapter.settings.items():
        given = options.value(args, name)
        if given != options.default(name) and sorted(_listed(given)) != sorted(_listed(saved)):
            raise CheckpointError(
                f"The adapter in {folder} has {name}={saved}, and not {given}. Leave that flag out."
            )
        setattr(args, name, saved)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def setup_model_and_optimizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Frozen weights have no copies in the optimizer, so they may come last."""
    result, flags = original(*args, **kwargs), options.parsed_arguments()
    if getattr(flags, "lora_base", None):
        from megatron_npu.checkpoints.any_format import (
            load_any_format,  # training imports this module
        )

        load_any_format(result[0], Path(flags.lora_base), lambda key: not is_adapter(key))
        if flags.save and dist.get_rank() == 0:
            settings = (getattr(flags, name) for name in Adapter._fields[2:])
            Adapter(flags.lora_base, flags.lora_base_fingerprint, *settings).write(Path(flags.save))
    return result


def generate_state_dict(
    original: Callable[..., Any], args: Any, model: list[Any], *rest: Any, **kwargs: Any
) -> Any:
    with ExitStack() as stack:
        for chunk in model if options.value(args, "lora_target_modules") else ():
            for name in {"sharded_state_dict", "state_dict_for_save_checkpoint"} & {*dir(chunk)}:
                filtered = functools.partial(_adapters_of, getattr(chunk, name))
                stack.enter_context(shadowing(chunk, **{name: filtered}))
        return original(args, model, *rest, **kwargs)


def _adapters_of(state_dict: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    return _only_adapters(state_dict(*args, **kwargs))


def _only_adapters(state: dict[str, Any]) -> dict[str, Any]:
    """Legacy nests its state, and needs the nests even when they are empty."""
    return {
        key: _only_adapters(value) if isinstance(value, dict) else value
        for key, value in state.items()
        if is_adapter(key) or (isinstance(value, dict) and "_extra_state" not in key)
    }


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.training.setup_model_and_optimizer",
        setup_model_and_optimizer,
        why="LoRA loads its base model beside the adapter",
    )
    patcher.wrap(
        "megatron.training.checkpointing.generate_state_dict",
        generate_state_dict,
        why="With LoRA a checkpoint holds only the adapters",
    )

"""`--use-checkpoint-args` restores all that defines the model, and its tokenizer."""

import argparse
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_npu.checkpoints.formats import legacy, origin
from megatron_npu.checkpoints.formats.torch_dist import is_checkpoint
from megatron_npu.files import atomic_folder
from megatron_npu.log import is_first_rank, notice
from megatron_npu.patching import Patcher
from megatron_npu.settings import architecture, options

_unset: dict[str, Any] = {}


def note_defaults(parser: argparse.ArgumentParser) -> None:
    _unset.update({action.dest: parser.get_default(action.dest) for action in parser._actions})


def load_args_from_checkpoint(
    original: Callable[..., Any], args: Any, load_arg: str = "load", *rest: Any, **kwargs: Any
) -> Any:
    given = dict(vars(args))
    result = original(args, load_arg, *rest, **kwargs)
    if not isinstance(result, tuple):  # there is no checkpoint yet
        return result
    held = legacy.as_stock_computed(vars(result[1]))
    saved = vars(result[1]) | held
    vars(args).update(
        {name: [v] if isinstance(given.get(name), list) else v for name, v in held.items()}
    )
    for name, value in architecture.saved_in(saved).items():
        field = architecture.FIELD_NAMES.get(name, name)
        _restore(args, field if field in given else name, value)
    if origin.ARGUMENT in saved:
        setattr(args, origin.ARGUMENT, saved[origin.ARGUMENT])
    if given.get("padded_vocab_size") is None and saved.get("valid_vocab_size"):
        args.padded_vocab_size = None  # to be padded for this layout
    flags = origin.tokenizer_of(Path(getattr(args, load_arg)), saved)
    is_ours = saved.get("tokenizer_name_or_path") or "tokenizer_type" not in saved
    if flags and is_ours and not (given["tokenizer_type"] or given.get("tokenizer_name_or_path")):
        vars(args).update(vars(flags))
    return result


def _restore(args: Any, name: str, value: Any) -> None:
    if not hasattr(args, name) and name in architecture.YARN:
        setattr(args, name, value)
    elif not hasattr(args, name):
        default = (architecture.COMMON | architecture.EXPERTS).get(name, value)
        if value != default:
            notice(f"the checkpoint has {name}={value}, which this Megatron lacks.")
    elif getattr(args, name) == _unset.get(name):
        setattr(args, name, value)
    elif getattr(args, name) != value:
        notice(f"{name} is {getattr(args, name)} as given, and was {value} in the checkpoint.")


def carry_tokenizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    flags = options.parsed_arguments()
    source = Path(options.value(flags, "tokenizer_name_or_path") or "")
    is_a_checkpoints = source.name == origin.TOKENIZER and is_checkpoint(source.parent)
    if is_a_checkpoints and flags.save and is_first_rank():
        destination = Path(flags.save, origin.TOKENIZER)
        if destination.resolve() != source.resolve():
            with atomic_folder(destination) as copy:
                shutil.copytree(source, copy, dirs_exist_ok=True)
    return original(*args, **kwargs)


def pad_vocabulary(args: Any) -> None:
    """A published model's vocabulary is neither its tokenizer's size nor always a round number."""
    valid = options.value(args, "valid_vocab_size")
    if valid and getattr(args, "padded_vocab_size", None) is None:
        ranks = args.tensor_model_parallel_size
        multiple = 1 if valid % ranks == 0 else ranks * args.make_vocab_size_divisible_by
        args.padded_vocab_size = math.ceil(valid / multiple) * multiple


def patch_checkpoint_args(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.training.setup_model_and_optimizer",
        carry_tokenizer,
        why="A converted model's tokenizer travels with the checkpoints that are saved from it",
    )
    patcher.wrap(
        "megatron.training.checkpointing.load_args_from_checkpoint",
        load_args_from_checkpoint,
        why="--use-checkpoint-args drops the norm's epsilon, RoPE scaling and more",
    )

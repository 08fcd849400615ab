"""The `args` in a checkpoint: restore those that define the model, or refuse a run that differs."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_npu import compat
from megatron_npu.checkpoints.formats import legacy, origin
from megatron_npu.checkpoints.formats.detection import format_of
from megatron_npu.checkpoints.formats.torch_dist import Reader, is_tracked, tracked
from megatron_npu.checkpoints.formats.torch_file import Files
from megatron_npu.checkpoints.huggingface.reader import arguments_in, has_config, holds_model
from megatron_npu.errors import CheckpointError
from megatron_npu.log import notice
from megatron_npu.settings import architecture
from megatron_npu.settings.defaults import defaults, is_typed
from megatron_npu.settings.options import get
from megatron_npu.settings.resolve import pad_vocabulary


def read(folder: Path | None) -> dict[str, Any]:
    """Return the arguments that an iteration holds. If it is damaged, loading it will say so."""
    if folder is not None and holds_model(folder):
        return arguments_in(folder)
    if folder is None or (kind := format_of(folder)) is None:
        return {}
    try:
        return (Files(folder) if kind == "torch" else Reader(folder)).args
    except CheckpointError:
        return {}


def latest_in(folder: str | None) -> dict[str, Any]:
    """Return the arguments of a run's newest checkpoint, if the folder has one."""
    return read(tracked(Path(str(folder)))) if is_tracked(folder) else {}


def is_from_hugging_face(folder: str | None) -> bool:
    """Whether a folder holds a Hugging Face model, or a checkpoint that descends from one."""
    return holds_model(folder) or bool(latest_in(folder).get(origin.ARGUMENT))


def choose_layers_that_group_experts(args: Namespace) -> None:
    """Take Transformer Engine's kind of layers for --moe-grouped-gemm, unless local ones are saved.

    From 0.17 Megatron groups the experts in no others.
    """
    is_grouped = get(args, "num_experts") and get(args, "moe_grouped_gemm")
    is_local = args.transformer_impl == "local" and not get(args, "use_legacy_models")
    if compat.LOCAL_LAYERS_GROUP_EXPERTS or not (is_grouped and is_local):
        return
    folders = (get(args, name) for name in ("lora_load", "load", "pretrained_checkpoint"))
    saved = next(filter(None, map(latest_in, folders)), {})
    if saved.get("transformer_impl") == "local":
        notice("This checkpoint has local layers, whose experts Megatron runs one by one.")
    else:
        notice("For grouped experts, --transformer-impl is transformer_engine, and not local.")
        args.transformer_impl = "transformer_engine"


def restore(args: Namespace, given: Mapping[str, Any], saved_args: Namespace, folder: Path) -> None:
    """Complete --use-checkpoint-args, whose fixed list lacks much of the model and the tokenizer.

    `given` has the arguments as they were before Megatron restored its list.
    """
    held = legacy.as_stock_computed(vars(saved_args))
    saved = vars(saved_args) | held
    for name, value in held.items():
        setattr(args, name, [value] if isinstance(given.get(name), list) else value)
    if saved.get(origin.ARGUMENT):
        architecture.require_release(architecture.computed_by(architecture.saved_in(saved)))
    if saved.get("moe_router_dtype") == "fp32":  # an NPU has no fp64
        _restore_unless_given(args, "moe_router_dtype", "fp32")
    for name, value in architecture.saved_in(saved).items():
        field = architecture.FIELD_NAMES.get(name, name)
        field = field if field in given else name
        _restore_unless_given(args, field, value)
        is_given = field in given and (given[field] != defaults.get(field) or is_typed(name))
        if is_given and given[field] != getattr(args, field):
            notice(
                f"--use-checkpoint-args sets {name} to {value}, in the place of the {given[field]} "
                "that was given. To change it, leave that flag out and give the model's flags."
            )
    if saved.get(origin.ARGUMENT):
        setattr(args, origin.ARGUMENT, saved[origin.ARGUMENT])
    if given.get("padded_vocab_size") is None and saved.get("valid_vocab_size"):
        args.padded_vocab_size = None  # to be padded for this layout
    flags = origin.tokenizer_of(folder, saved)
    is_ours = saved.get("tokenizer_name_or_path") or "tokenizer_type" not in saved
    if flags and is_ours and not (given["tokenizer_type"] or given.get("tokenizer_name_or_path")):
        vars(args).update(vars(flags))


def restore_from_hugging_face(args: Namespace, folder: Path) -> None:
    """Do all of --use-checkpoint-args for a folder that has a config.json."""
    saved = arguments_in(folder)
    restore(args, dict(vars(args)), Namespace(**saved), folder)
    for name in ("attention_dropout", "hidden_dropout"):
        if not is_typed(name):
            _restore_unless_given(args, name, saved.get(name, 0.0))


def adopt_vocabulary(args: Namespace, saved: Mapping[str, Any]) -> None:
    """Keep the padding out of a folder's softmax also in a run that gives the model's flags."""
    if not args.valid_vocab_size:
        args.valid_vocab_size = saved["valid_vocab_size"]
        vars(args).update(pad_vocabulary(args))


def refuse_a_config_without_weights(args: Namespace) -> None:
    """Such a folder describes a model, which is enough for a rehearsal and not for a run."""
    first = get(args, "pretrained_checkpoint") or (args.use_checkpoint_args and args.load)
    if has_config(first) and not holds_model(first):
        raise CheckpointError(f"{first} has a config.json and no weights. Complete its download.")


def _restore_unless_given(args: Namespace, name: str, value: Any) -> None:
    if not hasattr(args, name) and name in architecture.WITHOUT_A_FLAG:
        setattr(args, name, value)
    elif not hasattr(args, name):
        default = (architecture.COMMON | architecture.EXPERTS).get(name, value)
        if value != default:
            notice(f"the checkpoint has {name}={value}, which this Megatron lacks.")
    elif getattr(args, name) == defaults.get(name):
        setattr(args, name, value)


def refuse_what_upstream_ignored(saved_args: Namespace | None, args: Namespace) -> None:
    """Refuse a flag that we honour, and that upstream's legacy model took and ignored."""
    saved = getattr(saved_args, "__dict__", {})
    for name, value in legacy.as_stock_computed(saved).items():
        given = getattr(args, name, value)
        if given != value and given != [value]:
            raise CheckpointError(
                f"Upstream Megatron trained this legacy checkpoint with {name}={value}, whatever "
                f"its flags said, and this run has {given}. Set it to {value}."
            )


def refuse_other_stages(saved_args: Namespace | None, args: Namespace | None) -> None:
    """Refuse another --num-layer-list: a torch-format file numbers its layers within its stage."""
    saved = getattr(saved_args, "num_layer_list", None)
    if saved_args and args and saved != getattr(args, "num_layer_list", None):
        remedy = f"Pass --num-layer-list {','.join(map(str, saved))}" if saved else "Drop that flag"
        raise CheckpointError(
            f"This torch-format checkpoint was saved with another --num-layer-list. {remedy}; only "
            "torch_dist checkpoints load under other stages."
        )

"""Where a run that cannot resume a checkpoint takes its weights from."""

from pathlib import Path
from typing import Any

from megatron_npu.checkpoints.formats.torch_dist import TRACKER, tracked
from megatron_npu.checkpoints.formats.torch_file import holds_files
from megatron_npu.errors import CheckpointError, OptionError, UnsupportedError
from megatron_npu.settings import options


def find_initial_weights(args: Any) -> None:
    """Afterwards `initial_weights` may name a folder."""
    is_sharded = getattr(args, "use_torch_fsdp2", False)
    for flag in ("load", "pretrained_checkpoint"):
        _refuse_hugging_face(getattr(args, flag, None))
    resumes = getattr(args, "load", None) and Path(args.load, TRACKER).exists()
    if not (source := args.load if resumes else getattr(args, "pretrained_checkpoint", None)):
        return
    folder = tracked(Path(source), args.ckpt_step)
    asked = options.value(args, "get_dist_model_load_from_pt")
    wants_only_weights = asked or args.finetune or not resumes or folder.name == "release"
    has_lora = options.value(args, "lora_target_modules")
    if holds_files(folder):
        is_foreign = is_sharded or (asked and args.ckpt_format != "torch")
    else:  # as for a converted model in a line with --ckpt-format torch
        is_other = args.ckpt_format == "torch" and not (has_lora or args.auto_detect_ckpt_format)
        is_torch_dist = (folder / "metadata.json").exists()
        is_foreign = is_torch_dist and (is_sharded or (is_other and wants_only_weights))
    if not is_foreign:
        return
    if has_lora or args.use_legacy_models:
        raise UnsupportedError("LoRA and legacy models start only from the format that they save.")
    if not wants_only_weights:
        raise CheckpointError(
            f"FSDP resumes only torch_dcp checkpoints, and {folder} is none. Pass --finetune to "
            "start from its weights."
        )
    is_in_the_way = args.save and folder.parent.resolve() == Path(args.save).resolve()
    if is_in_the_way and folder.name != "release":
        raise OptionError(
            f"--save would write into the iterations of {source}. Name a new folder for --load and "
            "--save, and this one with --pretrained-checkpoint."
        )
    args.initial_weights = str(folder)
    args.load = args.pretrained_checkpoint = args.ckpt_step = None
    args.exit_on_missing_checkpoint = args.finetune = False


def _refuse_hugging_face(folder: str | None) -> None:
    """Megatron would find no checkpoint there, and start from random weights."""
    if not folder or Path(folder, TRACKER).exists() or not Path(folder, "config.json").exists():
        return
    if any(any(Path(folder).glob(files)) for files in ("*.safetensors", "pytorch_model*.bin")):
        raise CheckpointError(
            f"{folder} holds a Hugging Face model. Run `megatron-npu convert {folder} CHECKPOINT` "
            "once, and load that."
        )

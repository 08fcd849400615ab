"""The flags of FSDP."""

from pathlib import Path
from typing import Any

from megatron_npu.checkpoints.formats.torch_dist import tracked
from megatron_npu.core.distributed.torch_fully_sharded_data_parallel import (
    refuse_beside_fsdp,
    stop_accumulation_fusion,
)
from megatron_npu.errors import CheckpointError, OptionError, UnsupportedError
from megatron_npu.features.fsdp.settings import Settings
from megatron_npu.log import notice
from megatron_npu.settings import options


def check_sharding_flags(args: Any) -> None:
    """Afterwards `use_torch_fsdp2` means either FSDP."""
    asks_for_fsdp2 = getattr(args, "use_torch_fsdp2", False)
    path = options.value(args, "fsdp2_config_path")
    if path and not asks_for_fsdp2:
        raise OptionError("--fsdp2-config-path is for FSDP2. Add --use-torch-fsdp2.")
    if options.value(args, "use_fsdp1"):
        if asks_for_fsdp2:
            raise OptionError("use_fsdp1 and --use-torch-fsdp2 exclude each other. Drop one.")
        args.use_torch_fsdp2 = True  # Megatron's way to our wrapper
    if is_sharded := getattr(args, "use_torch_fsdp2", False):
        refuse_beside_fsdp(args)
        Settings.read(path, args.world_size)
        stop_accumulation_fusion(args)
        _save_as_torch_dcp(args)
    elif getattr(args, "init_model_with_meta_device", False) and not _uses_megatrons_fsdp(args):
        notice("Without FSDP a rank holds all its weights, so they are built on its device.")
        args.init_model_with_meta_device = False
    if (
        not is_sharded
        and getattr(args, "load", None)
        and _is_torch_dcp(tracked(Path(args.load)))
        and not _uses_megatrons_fsdp(args)
    ):
        raise CheckpointError(
            f"{args.load} is FSDP's. Add --use-torch-fsdp2, or get torch_dist weights with "
            "`megatron-npu convert`."
        )


def _is_torch_dcp(folder: Path) -> bool:
    return (folder / ".metadata").exists() and not (folder / "metadata.json").exists()


def _uses_megatrons_fsdp(args: Any) -> bool:
    return any(getattr(args, flag, False) for flag in ("use_custom_fsdp", "use_megatron_fsdp"))


def _save_as_torch_dcp(args: Any) -> None:
    if args.async_save:
        raise UnsupportedError("FSDP's checkpoints are saved in step. Drop --async-save.")
    if args.ckpt_format != "torch_dcp" and args.save:
        notice("FSDP saves --ckpt-format torch_dcp, which `megatron-npu convert` reads.")
    args.ckpt_format = "torch_dcp"

"""What happens to a model between its provider and its data-parallel wrapper."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_npu.checkpoints.any_format import load_any_format
from megatron_npu.checkpoints.formats.torch_file import holds_files
from megatron_npu.features.fsdp.placement import parameters_off_the_device
from megatron_npu.log import notice
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings import options


def _provide(provider: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    flags = options.parsed_arguments()
    if not getattr(flags, "use_torch_fsdp2", False):
        return provider(*args, **kwargs)
    is_first = dist.get_rank() == 0  # sharding hands its weights to the others
    with (
        parameters_off_the_device(is_first) if flags.init_model_with_meta_device else nullcontext()
    ):
        model = provider(*args, **kwargs)
    if folder := getattr(flags, "initial_weights", None):
        takes_part = is_first or holds_files(Path(folder))  # all ranks check a file's shapes
        with torch.device("cpu"):  # Megatron's is meta here, where no collective works
            load_any_format([model], Path(folder), lambda name: takes_part)
    return model


def setup_model_and_optimizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model, optimizer, scheduler = original(*args, **kwargs)
    flags = options.parsed_arguments()
    if folder := getattr(flags, "initial_weights", None):
        notice(f"Starting from the weights in {folder}, with a new optimizer.")
        if not flags.use_torch_fsdp2:
            load_any_format(model, Path(folder), lambda name: True)
            if optimizer:
                optimizer.reload_model_params()
    return model, optimizer, scheduler


def get_model(
    original: Callable[..., Any], model_provider_func: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(functools.partial(_provide, model_provider_func), *args, **kwargs)


def build_stages(
    original: Callable[..., Any], build_model_func: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(functools.partial(_provide, build_model_func), *args, **kwargs)


def patch_model_building(patcher: Patcher) -> None:
    why = "Initialise real weights off the device, and load an unsharded checkpoint before sharding"
    patcher.wrap(
        "megatron.training.training.setup_model_and_optimizer",
        setup_model_and_optimizer,
        why="A run starts from weights in another format than it saves",
    )
    patcher.wrap("megatron.training.training.get_model", get_model, why=why)
    patcher.wrap(
        "megatron.training.models.dist_utils.build_virtual_pipeline_stages",
        build_stages,
        why=why,
        releases=Releases(since="0.18"),
    )

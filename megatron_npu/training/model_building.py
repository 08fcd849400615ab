"""What happens to a model between its provider and its data-parallel wrapper."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

from megatron_npu import options
from megatron_npu.core.dist_checkpointing.weights import load_weights
from megatron_npu.core.distributed.sharding.placement import (
    parameters_off_the_device,
)
from megatron_npu.log import notice
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.stored import torch_file
from megatron_npu.training.weights import load_file


def _provide(provider: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    flags = options.parsed_arguments()
    is_sharded = getattr(flags, "use_torch_fsdp2", False)
    # Sharding hands the first rank's weights to the others.
    needs_weights = not is_sharded or dist.get_rank() == 0
    waits = is_sharded and flags.init_model_with_meta_device
    with parameters_off_the_device(needs_weights) if waits else nullcontext():
        model = provider(*args, **kwargs)
    if folder := getattr(flags, "initial_weights", None):
        notice(f"Starting from the weights in {folder}, with a new optimizer.")
        if not torch_file.holds_files(Path(folder)):
            load_weights([model], Path(folder), lambda key: needs_weights)
        else:
            chunk = kwargs.get(
                "vp_stage", parallel_state.get_virtual_pipeline_model_parallel_rank()
            )
            load_file(
                model, Path(folder), chunk if flags.virtual_pipeline_model_parallel_size else None
            )
    return model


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
    patcher.wrap("megatron.training.training.get_model", get_model, why=why)
    patcher.wrap(
        "megatron.training.models.dist_utils.build_virtual_pipeline_stages",
        build_stages,
        why=why,
        releases=Releases(since="0.18"),
    )

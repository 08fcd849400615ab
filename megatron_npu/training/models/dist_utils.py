"""What happens to a model between its provider and its data-parallel wrapper."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from megatron_npu.features.fsdp.building import build_whole
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings.options import get, parsed_arguments
from megatron_npu.training.global_vars import weight_source


def provide(provider: Callable[..., nn.Module], /, *args: Any, **kwargs: Any) -> nn.Module:
    """Call a script's model provider, in the way that FSDP needs if the run has it."""
    flags, build = parsed_arguments(), functools.partial(provider, *args, **kwargs)
    if not get(flags, "use_torch_fsdp2"):
        return build()
    return build_whole(build, weight_source(flags), flags.init_model_with_meta_device)


def build_virtual_pipeline_stages(
    original: Callable[..., Any], build_model_func: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return original(functools.partial(provide, build_model_func), *args, **kwargs)


def patch_model_building(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.models.dist_utils.build_virtual_pipeline_stages",
        build_virtual_pipeline_stages,
        why="FSDP builds its model off the device, and loads unsharded weights before sharding",
        releases=Releases(since="0.18"),
    )

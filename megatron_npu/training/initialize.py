"""Start-up builds the dataset helper if it must, and no CUDA kernel."""

import importlib
import os

import torch.distributed as dist

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def compile_dependencies() -> None:
    utils = importlib.import_module("megatron.core.datasets.utils")
    # One rank first, in case the nodes share the checkout; then one rank of each node.
    for builds in (dist.get_rank() == 0, os.environ.get("LOCAL_RANK") == "0"):
        if builds:
            utils.compile_helpers()
        dist.barrier()
    importlib.invalidate_caches()


def skip_warm_up(*args: object, **kwargs: object) -> None:
    """The functions that it would compile ahead of time run eagerly."""


def patch_initialize(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.training.initialize._compile_dependencies",
        compile_dependencies,
        why="There is no CUDA compiler",
    )
    patcher.replace(
        "megatron.training.kernel_warmup.warmup_training_kernels",
        skip_warm_up,
        why="Nothing is compiled, and the warm-up ends in calls that need a GPU",
        releases=Releases(since="0.20"),
    )

"""Start-up builds no CUDA kernel, and joins the ranks of this attempt of torchrun's."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from megatron_npu.features.availability.restart import meeting_afresh
from megatron_npu.patching import Patcher


def compile_dependencies() -> None:
    """Build the dataset helper if a checkout lacks it, and nothing else."""
    utils = importlib.import_module("megatron.core.datasets.utils")
    # One rank first, in case the nodes share the checkout; then one rank of each node.
    for builds in (dist.get_rank() == 0, os.environ.get("LOCAL_RANK") == "0"):
        if builds:
            utils.compile_helpers()
        dist.barrier()
    importlib.invalidate_caches()


def initialize_distributed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with meeting_afresh():
        return original(*args, **kwargs)


def initialize_tp_communicators(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Set nothing up: --tp-comm-overlap runs on MC2, which needs no buffers of its own."""


def patch_initialize(patcher: Patcher) -> None:
    module = "megatron.training.initialize"
    patcher.replace(
        f"{module}._compile_dependencies", compile_dependencies, why="There is no CUDA compiler"
    )
    patcher.wrap(
        f"{module}._initialize_distributed",
        initialize_distributed,
        why="After a restart by torchrun, ranks would connect to the dead ones' addresses",
    )
    patcher.wrap(
        f"{module}._initialize_tp_communicators",
        initialize_tp_communicators,
        why="--tp-comm-overlap runs on MC2, and not on Transformer Engine's user buffers",
    )

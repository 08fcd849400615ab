"""The config of parallelism, without the one setting that HCCL cannot honour."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.model_parallel_config import ModelParallelConfig


def unbatch_virtual_stages(
    backend: str, original: Callable[[Any], None], self: ModelParallelConfig
) -> None:
    """On an NPU, have virtual pipeline stages send and receive their messages one by one."""
    original(self)
    if backend == "npu" and self.virtual_pipeline_model_parallel_size:
        self.batch_p2p_comm = False


def patch_model_parallel_config(patcher: Patcher) -> None:
    """Fit the config to the backend."""
    patcher.wrap(
        "megatron.core.model_parallel_config.ModelParallelConfig.__post_init__",
        functools.partial(unbatch_virtual_stages, patcher.backend.name),
        why="HCCL's batch of sends and receives does not support virtual stages",
    )

"""The run's config, which repeats two checks of the command line that our FSDP does not need."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from megatron_npu.patching import Patcher, shadowing
from megatron_npu.releases import Releases
from megatron_npu.training.arguments import cuda_variables


def validate_ddp_config(original: Callable[[Any], None], self: Any) -> None:
    """Validate, and let FSDP have tied embeddings and any CUDA_DEVICE_MAX_CONNECTIONS."""
    with ExitStack() as stack:
        stack.enter_context(cuda_variables(has_fsdp=True))
        if hasattr(self.model, "share_embeddings_and_output_weights"):
            stack.enter_context(shadowing(self.model, share_embeddings_and_output_weights=False))
        original(self)


def patch_run_config(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.config.container.PretrainConfigContainer._validate_ddp_config",
        validate_ddp_config,
        why="Our FSDP takes tied embeddings, and only CUDA reads CUDA_DEVICE_MAX_CONNECTIONS",
        releases=Releases(since="0.21"),
    )

"""Mirrors megatron.core.distributed."""

from megatron_npu.core.distributed import (
    distributed_data_parallel,
    distributed_data_parallel_config,
    finalize_model_grads,
    param_and_grad_buffer,
    torch_fully_sharded_data_parallel,
    torch_fully_sharded_data_parallel_config,
)
from megatron_npu.patching import Patcher


def patch_distributed(patcher: Patcher) -> None:
    """Patch both kinds of data parallelism, DDP and FSDP."""
    finalize_model_grads.patch(patcher)
    distributed_data_parallel.patch(patcher)
    param_and_grad_buffer.patch(patcher)
    distributed_data_parallel_config.patch(patcher)
    torch_fully_sharded_data_parallel.patch(patcher)
    torch_fully_sharded_data_parallel_config.patch(patcher)

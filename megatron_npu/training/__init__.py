"""Mirrors megatron.training, which may not be installed: nothing here imports it at the top."""

from megatron_npu.settings.mindspeed import patch_mindspeed_flags
from megatron_npu.training.arguments import patch_arguments
from megatron_npu.training.checkpoint_args import patch_checkpoint_args
from megatron_npu.training.checkpointing import patch_checkpointing
from megatron_npu.training.data_samplers import patch_data_loaders
from megatron_npu.training.devices import patch_devices
from megatron_npu.training.initialize import patch_initialize
from megatron_npu.training.log_handler import patch_logging
from megatron_npu.training.model_building import patch_model_building
from megatron_npu.training.profiling import patch_profiling
from megatron_npu.training.throughput import patch_throughput
from megatron_npu.training.tokenizer import patch_tokenizer
from megatron_npu.training.torch_dcp import patch_torch_dcp
from megatron_npu.training.utils import patch_step_statistics

__all__ = [
    "patch_arguments",
    "patch_checkpoint_args",
    "patch_checkpointing",
    "patch_data_loaders",
    "patch_devices",
    "patch_initialize",
    "patch_logging",
    "patch_mindspeed_flags",
    "patch_model_building",
    "patch_profiling",
    "patch_step_statistics",
    "patch_throughput",
    "patch_tokenizer",
    "patch_torch_dcp",
]

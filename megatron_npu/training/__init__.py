"""Mirrors megatron.training, which may not be installed: nothing here imports it at the top."""

from megatron_npu.training.arguments import patch_arguments
from megatron_npu.training.async_utils import patch_async_saving
from megatron_npu.training.checkpointing import patch_checkpointing
from megatron_npu.training.config.container import patch_run_config
from megatron_npu.training.datasets.data_samplers import patch_data_loaders
from megatron_npu.training.dist_signal_handler import patch_signal_handler
from megatron_npu.training.global_vars import patch_global_vars
from megatron_npu.training.initialize import patch_initialize
from megatron_npu.training.kernel_warmup import patch_kernel_warmup
from megatron_npu.training.log_handler import patch_logging
from megatron_npu.training.models.dist_utils import patch_model_building
from megatron_npu.training.models.gpt import patch_gpt_builder
from megatron_npu.training.training import patch_training_loop
from megatron_npu.training.utils import patch_utils
from megatron_npu.training.yaml_arguments import patch_yaml_arguments

__all__ = [
    "patch_arguments",
    "patch_async_saving",
    "patch_checkpointing",
    "patch_data_loaders",
    "patch_global_vars",
    "patch_gpt_builder",
    "patch_initialize",
    "patch_kernel_warmup",
    "patch_logging",
    "patch_model_building",
    "patch_run_config",
    "patch_signal_handler",
    "patch_training_loop",
    "patch_utils",
    "patch_yaml_arguments",
]

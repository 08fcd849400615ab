"""Mirrors megatron.core: the replacement for `megatron/core/X/y.py` lives in `core/X/y.py`.

A mirror holds replacement classes and functions, and a `patch` function that applies them. Each of
Megatron's attributes is patched once, by the mirror of the module that defines it. What Megatron
lacks lives in `features/` and `layers/`, which the replacements call.
"""

from megatron_npu.core.activation_policy.offload import patch_activation_offloading
from megatron_npu.core.activation_policy.recompute import patch_recomputation
from megatron_npu.core.datasets import patch_datasets
from megatron_npu.core.dist_checkpointing import patch_dist_checkpointing
from megatron_npu.core.distributed import patch_distributed
from megatron_npu.core.extensions import patch_transformer_engine
from megatron_npu.core.fp8_utils import patch_fp8_utils
from megatron_npu.core.fusions import patch_fusions
from megatron_npu.core.jit import patch_jit
from megatron_npu.core.model_parallel_config import patch_model_parallel_config
from megatron_npu.core.models import patch_layer_specs, patch_models
from megatron_npu.core.ops.loss import patch_cross_entropy
from megatron_npu.core.ops.norm import patch_norms
from megatron_npu.core.optimizer import patch_optimizer
from megatron_npu.core.parallel_state import patch_parallel_state
from megatron_npu.core.pipeline_parallel import patch_pipeline_parallel
from megatron_npu.core.rerun_state_machine import patch_rerun_state_machine
from megatron_npu.core.ssm import patch_gated_delta_net
from megatron_npu.core.tensor_parallel import patch_tensor_parallel
from megatron_npu.core.timers import patch_timers
from megatron_npu.core.tokenizers.utils.build_tokenizer import patch_tokenizer
from megatron_npu.core.transformer import patch_transformer
from megatron_npu.core.transformer.moe import patch_moe
from megatron_npu.core.utils import patch_utils

__all__ = [
    "patch_activation_offloading",
    "patch_cross_entropy",
    "patch_datasets",
    "patch_dist_checkpointing",
    "patch_distributed",
    "patch_fp8_utils",
    "patch_fusions",
    "patch_gated_delta_net",
    "patch_jit",
    "patch_layer_specs",
    "patch_model_parallel_config",
    "patch_models",
    "patch_moe",
    "patch_norms",
    "patch_optimizer",
    "patch_parallel_state",
    "patch_pipeline_parallel",
    "patch_recomputation",
    "patch_rerun_state_machine",
    "patch_tensor_parallel",
    "patch_timers",
    "patch_tokenizer",
    "patch_transformer",
    "patch_transformer_engine",
    "patch_utils",
]

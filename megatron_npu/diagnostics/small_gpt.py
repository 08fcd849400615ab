"""A small byte-level Llama and its training loop, for the demo and the doctor.

It uses plain `megatron.core`, so import it after `exec_adaptation()`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor

LENGTH = 128
LEARNING_RATE = 3e-3


@contextmanager
def model_parallel(**settings: Any) -> Iterator[None]:
    """Set up Megatron's process groups for the duration of the block."""
    parallel_state.initialize_model_parallel(**settings)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()


def build_model(bf16: bool = False, **options: Any) -> DistributedDataParallel:
    """Build the model from a fixed seed. `options` are further fields of its config.

    In bf16 it is set up for the distributed optimizer, as most real runs are.
    """
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=3,
        hidden_size=128,
        ffn_hidden_size=320,
        num_attention_heads=4,
        num_query_groups=2,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        gradient_accumulation_fusion=True,
        finalize_model_grads_func=finalize_model_grads,
        bf16=bf16,
        params_dtype=torch.bfloat16 if bf16 else torch.float32,
        **options,
    )
    spec = get_gpt_layer_with_transformer_engine_spec()
    model = GPTModel(config, spec, 256, LENGTH, position_embedding_type="rope").cuda()
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=bf16)
    return DistributedDataParallel(config, ddp, Float16Module(config, model) if bf16 else model)


def byte_losses(model: DistributedDataParallel, windows: Tensor) -> Tensor:
    """Return the loss of predicting each byte of `windows` [batch, length + 1] but the first."""
    windows = windows.long().cuda()
    return model(windows[:, :-1], None, None, labels=windows[:, 1:])


def _forward_step(
    batches: Iterator[Tensor], model: DistributedDataParallel
) -> tuple[Tensor, Callable[[Tensor], object]]:
    def loss_func(losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return losses.mean(), {"loss": losses.detach().mean()}

    return byte_losses(model, next(batches)), loss_func


def fit(
    model: DistributedDataParallel, batches: Iterator[Tensor], steps: int, warmup_steps: int
) -> Iterator[float]:
    """Train with AdamW, a linear warm-up and a cosine decay, and yield the loss of each step."""
    config = OptimizerConfig(
        lr=LEARNING_RATE,
        adam_beta2=0.95,
        weight_decay=0.1,
        bf16=model.config.bf16,
        params_dtype=model.config.params_dtype,
        use_distributed_optimizer=model.ddp_config.use_distributed_optimizer,
    )
    optimizer = get_megatron_optimizer(config, [model])
    for step in range(steps):
        warmup = min(1, (step + 1) / warmup_steps)
        decay = math.cos(math.pi * step / steps)
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * warmup * (0.55 + 0.45 * decay)
        model.zero_grad_buffer()
        optimizer.zero_grad()
        batch = next(batches)
        (report,) = get_forward_backward_func()(
            forward_step_func=_forward_step,
            data_iterator=iter([batch]),
            model=model,
            num_microbatches=1,
            seq_length=LENGTH,
            micro_batch_size=len(batch),
            forward_only=False,
        )
        optimizer.step()
        yield report["loss"].item()

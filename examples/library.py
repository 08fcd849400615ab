"""Megatron as a library, as in verl and ms-swift: no argv, packed batches, frozen weights.

torchrun --nproc-per-node 2 examples/library.py
"""

import itertools
import os

import megatron_npu

megatron_npu.exec_adaptation()

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

VOCABULARY, LENGTHS = 64, (24, 8, 32)


def build():
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        gradient_accumulation_fusion=True,
        finalize_model_grads_func=finalize_model_grads,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
    )
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    gpt = GPTModel(config, spec, VOCABULARY, max(LENGTHS), position_embedding_type="rope").cuda()
    # Freeze before wrapping: the wrapper makes room for the other gradients only.
    gpt.embedding.requires_grad_(False)
    gpt.decoder.layers[0].requires_grad_(False)
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = DistributedDataParallel(config, ddp_config, Float16Module(config, gpt))
    settings = OptimizerConfig(lr=3e-3, bf16=True, use_distributed_optimizer=True)
    return model, get_megatron_optimizer(settings, [model])


def forward_step(batches, model):
    """The documents lie end to end in one row, and each sees only itself."""
    tokens = torch.cat(next(batches))[None].cuda()
    ends = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32).cuda()
    packing = PackedSeqParams(
        "thd", ends, ends, max_seqlen_q=max(LENGTHS), max_seqlen_kv=max(LENGTHS)
    )
    losses = model(tokens, None, None, labels=(tokens + 1) % VOCABULARY, packed_seq_params=packing)
    return losses, lambda losses: (losses.mean(), {"loss": losses.detach().mean()})


def train(model, optimizer, steps):
    """Yield each step's loss."""
    generator = torch.Generator("cpu").manual_seed(parallel_state.get_data_parallel_rank())
    for _ in range(steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        documents = [torch.randint(VOCABULARY, (n,), generator=generator) for n in LENGTHS]
        [report] = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter([documents]),
            model=[model],
            num_microbatches=1,
            seq_length=sum(LENGTHS),
            micro_batch_size=1,
        )
        optimizer.step()
        yield report["loss"].item()


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    for step, loss in enumerate(train(*build(), steps=40), 1):
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}")
    dist.destroy_process_group()

"""Caption stripes: an image encoder and a GPT train together, each in a layout of its own.

    torchrun --nproc-per-node 2 examples/image_and_text.py

The encoder's layout is in image_and_text.json: data parallel, beside a tensor-parallel decoder.
"""

import functools
import os
from pathlib import Path

import megatron_npu

megatron_npu.exec_adaptation()

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.package_info import __version__
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlock

from megatron_npu.mixed_layout import Encoder

PATCHES, PIXELS, WORDS, VOCABULARY, BATCH = 8, 16, 8, 32, 8


class Vision(torch.nn.Module):
    """Its transformer is split over `groups`; the projection before it is whole on each rank."""

    def __init__(self, config, groups):
        super().__init__()
        self.config, self.projection = config, torch.nn.Linear(PIXELS, config.hidden_size)
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
        spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
        self.blocks = TransformerBlock(config, spec, **groups)

    def forward(self, patches):
        return self.blocks(self.projection(patches), attention_mask=None)


def own_batch(step):
    """Each image has one bright column, and its caption counts on from that column's number."""
    generator = torch.Generator("cpu").manual_seed(step)
    columns = torch.randint(PIXELS, (BATCH,), generator=generator)
    images = (
        torch.rand(PATCHES, BATCH, PIXELS, generator=generator) / 4 + torch.eye(PIXELS)[columns]
    )
    captions = columns[:, None] + torch.arange(WORDS)
    replicas = parallel_state.get_data_parallel_group()
    images = images.chunk(replicas.size(), 1)[replicas.rank()]
    return images.cuda(), captions.chunk(replicas.size())[replicas.rank()].cuda()


def forward_step(encoder, batches, decoder):
    images, captions = next(batches)
    words = decoder.module.embedding(captions[:, :-1], position_ids=None)
    sequence = torch.cat([encoder(images), words, torch.zeros_like(words[:1])])
    labels = torch.nn.functional.pad(captions, (PATCHES - 1, 1))
    counts = torch.nn.functional.pad(torch.ones_like(captions), (PATCHES - 1, 1))
    group = parallel_state.get_context_parallel_group()
    # A context-parallel rank takes a chunk from either end.
    chunks = torch.arange(len(sequence)).view(2 * group.size(), -1)
    own = chunks[[group.rank(), -1 - group.rank()]].flatten().cuda()
    losses = decoder(None, None, None, decoder_input=sequence[own], labels=labels[:, own])

    def loss(losses):
        total, words = (losses * counts[:, own]).sum(), counts[:, own].sum().int()
        if __version__.startswith("0.12."):  # which leaves the count over these ranks to the script
            dist.all_reduce(words, group=group)
        return total, words, {"total": total.detach() / (BATCH * WORDS)}

    return losses, loss


def build(per_token=True, **settings):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        calculate_per_token_loss=per_token,
        use_cpu_initialization=True,  # the same weights in any layout
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        context_parallel_size=parallel_state.get_context_parallel_world_size(),
        **settings,
    )
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    gpt = GPTModel(config, spec, VOCABULARY, PATCHES + WORDS, position_embedding_type="rope")
    decoder = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt.cuda())
    encoder = Encoder("image_encoder", config, Vision)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=2e-3), [decoder])
    return encoder, decoder, encoder.train_with(decoder, optimizer)


def train_step(encoder, decoder, optimizer, step):
    encoder.zero_grad_buffer()
    decoder.zero_grad_buffer()
    optimizer.zero_grad()
    [report] = get_forward_backward_func()(
        forward_step_func=functools.partial(forward_step, encoder),
        data_iterator=iter([own_batch(step)]),
        model=[decoder],
        num_microbatches=1,
        seq_length=PATCHES + WORDS,
        micro_batch_size=BATCH // parallel_state.get_data_parallel_world_size(),
    )
    _, grad_norm, _ = optimizer.step()
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    dist.all_reduce(report["total"], group=replicas)
    return report["total"].item(), float(grad_norm)


if __name__ == "__main__":
    megatron_npu.exec_adaptation(config=Path(__file__).with_suffix(".json"))
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    parts = build()
    for step in range(60):
        loss, _ = train_step(*parts, step)
        if dist.get_rank() == 0 and step % 10 == 9:
            print(f"step {step + 1}: loss {loss:.3f}")
    dist.destroy_process_group()

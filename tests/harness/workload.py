"""Train a GPT with megatron.core, the same way whether or not it is adapted."""

import contextlib
import functools
import inspect
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, distributed, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import torch as torch_dist  # noqa: F401
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module

from tests.harness.batches import model_inputs
from tests.harness.groups import reuse_groups

STYLES = {
    "gpt2": {},
    "llama": {
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
    },
}


@contextlib.contextmanager
def model_parallel(tp=1, pp=1, vpp=None, ep=1, seed=1234, etp=None, cp=1, levels=None):
    reuse_groups()
    parallel_state.initialize_model_parallel(
        tp,
        pp,
        vpp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        context_parallel_size=cp,
        hierarchical_context_parallel_sizes=levels,
    )
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()


def precision(job):
    dtype = getattr(torch, job.dtype)
    return {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}


def layout(job, seed=1234):
    experts = job.config.get("expert_model_parallel_size", 1)
    etp = job.config.get("expert_tensor_parallel_size")
    levels = job.config.get("hierarchical_context_parallel_sizes")
    return model_parallel(job.tp, job.pp, job.vpp, experts, seed, etp, job.cp, levels)


def make_config(job):
    settings = {
        "num_layers": job.layers,
        "hidden_size": job.hidden,
        "ffn_hidden_size": job.ffn,
        "num_attention_heads": job.heads,
        "num_query_groups": job.groups if job.style == "llama" else job.heads,
        "hidden_dropout": job.dropout,
        "attention_dropout": job.dropout,
        "init_method_std": job.init_std,
        "tensor_model_parallel_size": job.tp,
        "pipeline_model_parallel_size": job.pp,
        "context_parallel_size": job.cp,
        "virtual_pipeline_model_parallel_size": job.vpp,
        "pipeline_dtype": getattr(torch, job.dtype),
        "finalize_model_grads_func": finalize_model_grads,
    }
    if job.moe:  # all that stock has without Transformer Engine
        settings |= {"moe_grouped_gemm": False, "moe_token_dispatcher_type": "allgather"}
    settings |= precision(job) | STYLES[job.style] | job.moe | job.config
    is_latent = settings.get("multi_latent_attention")
    return (MLATransformerConfig if is_latent else TransformerConfig)(**settings)


def make_model(job, config=None, chunk=None):
    """One chunk of the model, without the wrappers for 16 bits and for data parallelism."""
    config = config or make_config(job)
    stage = {}
    if chunk is not None:
        parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
        if "vp_stage" in inspect.signature(GPTModel.__init__).parameters:
            stage = {"vp_stage": chunk}
    use_te = job.impl == "transformer_engine"
    if getattr(config, "experimental_attention_variant", None):
        from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs

        spec = specs.get_transformer_block_with_experimental_attention_variant_spec(config, **stage)
    elif config.num_moe_experts or config.multi_latent_attention:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_te, **stage)
    elif job.impl == "local":
        spec = gpt_layer_specs.get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm)
    else:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            qk_layernorm=config.qk_layernorm
        )
    if config.mtp_num_layers:
        stage["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, use_te)
    positions = job.positions or ("rope" if job.style == "llama" else "learned_absolute")
    rank, last_chunk = parallel_state.get_pipeline_model_parallel_rank(), (job.vpp or 1) - 1
    model = GPTModel(
        config,
        spec,
        job.vocabulary,
        job.length,
        pre_process=rank == 0 and not chunk,
        post_process=rank == job.pp - 1 and (chunk or 0) == last_chunk,
        share_embeddings_and_output_weights=job.style == "gpt2",
        position_embedding_type=positions,
        **stage,
    )
    for name, parameter in model.named_parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        if job.frozen and job.frozen in name:
            parameter.requires_grad_(False)
        if name.endswith("softmax_offset"):  # which stock 0.15 leaves uninitialised
            parameter.data.copy_(torch.linspace(-1, 1, len(parameter)))
    return model.cuda()


def micro_batches(job, step):
    """This replica's share of the step's global batch, which is the same under any layout."""
    share = job.tokens(step).chunk(parallel_state.get_data_parallel_world_size())
    return share[parallel_state.get_data_parallel_rank()].split(job.micro_batch)


def forward_step(job, batches, model):
    losses = model(**model_inputs(job, next(batches).cuda()))
    # Megatron multiplies a plain loss by the context-parallel size.
    share = (lambda loss: loss / job.cp) if job.cp > 1 else (lambda loss: loss)
    return losses, lambda losses: (share(losses.mean()), {"loss": losses.detach().mean()})


class Trainer:
    def __init__(self, job):
        self.job, self.config = job, make_config(job)
        chunks = range(job.vpp) if job.vpp else [None]
        self.models = [make_model(job, self.config, chunk) for chunk in chunks]
        if job.load:
            self.load_weights(job.load)
        is_half = job.dtype != "float32"
        halves = [Float16Module(self.config, m) if is_half else m for m in self.models]
        shared = {"use_distributed_optimizer": job.distributed_optimizer}
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **shared, **job.ddp)
        wrapper = distributed.TorchFullyShardedDataParallel if job.fsdp else DistributedDataParallel
        self.wrapped = [wrapper(self.config, ddp, model) for model in halves]
        settings = {"lr": job.lr, "weight_decay": 0.1, "clip_grad": 1.0, **job.optimizer}
        optimizer_config = OptimizerConfig(**settings, **shared, **precision(job))
        self.optimizer = get_megatron_optimizer(optimizer_config, self.wrapped)
        self.config.grad_scale_func = self.optimizer.scale_loss
        if ddp.overlap_grad_reduce:
            no_sync = [model.no_sync for model in self.wrapped]
            self.config.no_sync_func = no_sync if job.vpp else no_sync[0]

    def weights(self):
        state = {}
        for chunk, model in enumerate(self.models):
            if self.job.vpp:
                parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
            state[f"model{chunk}"] = model.sharded_state_dict(metadata=checkpoint_metadata())
        return state

    def load_weights(self, folder):
        loaded = dist_checkpointing.load(self.weights(), folder)
        for chunk, model in enumerate(self.models):
            model.load_state_dict(loaded[f"model{chunk}"])

    def save_weights(self, folder):
        os.makedirs(folder, exist_ok=True)
        dist_checkpointing.save(self.weights(), folder)

    def forward_backward(self, step):
        job, batches = self.job, micro_batches(self.job, step)
        for model in self.wrapped:
            model.zero_grad_buffer()
        self.optimizer.zero_grad()
        return get_forward_backward_func()(
            forward_step_func=functools.partial(forward_step, job),
            data_iterator=[iter(batches) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=len(batches),
            seq_length=job.length,
            micro_batch_size=job.micro_batch,
            forward_only=False,
        )

    def step(self, step):
        """Return the loss and the gradient norm, on every rank."""
        reports = self.forward_backward(step)
        _, grad_norm, _ = self.optimizer.step()
        # Only the last stage has losses, and each of its ranks has as many.
        total = torch.tensor(
            [sum(report["loss"].item() for report in reports), float(len(reports))]
        ).cuda()
        dist.all_reduce(total)
        return (total[0] / total[1]).item(), None if grad_norm is None else float(grad_norm)


def checkpoint_metadata():
    return {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}


def train(job):
    """Return the loss, gradient norm and seconds of each step."""
    history = {"loss": [], "grad_norm": [], "seconds": []}
    with layout(job):
        trainer = Trainer(job)
        for step in range(job.first_step, job.first_step + job.steps):
            started = time.perf_counter()
            results = (*trainer.step(step), time.perf_counter() - started)
            for values, value in zip(history.values(), results, strict=True):
                values.append(value)
        if job.save:
            trainer.save_weights(job.save)
    return history


def state_keys(job):
    with model_parallel():
        return list(make_model(job).state_dict())


def train_from_file(job, path):
    """Return the first step's loss on the weights of a torch-format file."""
    with layout(job):
        trainer = Trainer(job)
        trainer.models[0].load_state_dict(torch.load(path, "cpu", weights_only=False)[0][0])
        return trainer.step(job.first_step)[0]

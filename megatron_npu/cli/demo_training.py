"""The demo's model and loop: plain megatron.core, to be imported after adaptation."""

import math
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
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
from torch import Tensor
from tqdm import trange

LENGTH, BATCH, LEARNING_RATE, WARMUP_STEPS = 128, 16, 3e-3, 20
HELD_OUT_WINDOWS = 256


@dataclass(frozen=True)
class Result:
    first_loss: float
    last_loss: float
    held_out_loss: float
    tokens_per_second: float
    sample: str


def train(text: bytes, steps: int) -> Result:
    """Train on the first nine tenths of the text, and test on the rest."""
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    training, held_out = data.tensor_split([len(data) * 9 // 10])
    _start_one_rank()
    try:
        model = _build_model()
        started = time.perf_counter()
        losses = list(_fit(model, _random_batches(training), steps))
        speed = steps * BATCH * LENGTH / (time.perf_counter() - started)
        model.eval()
        sample = _sample(model, prompt=held_out[:32])
        return Result(losses[0], losses[-1], _evaluate(model, held_out), speed, sample)
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def _start_one_rank() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def _build_model() -> Any:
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
    )
    spec = get_gpt_layer_with_transformer_engine_spec()
    model = GPTModel(config, spec, 256, LENGTH, position_embedding_type="rope").cuda()
    return DistributedDataParallel(config, DistributedDataParallelConfig(), model)


def _random_batches(data: Tensor) -> Iterator[Tensor]:
    windows, generator = data.unfold(0, LENGTH + 1, 1), torch.Generator().manual_seed(0)
    while True:
        yield windows[torch.randint(len(windows), (BATCH,), generator=generator)]


def _byte_losses(model: Any, windows: Tensor) -> Tensor:
    windows = windows.long().cuda()
    return model(windows[:, :-1], None, None, labels=windows[:, 1:])


def _forward_step(batches: Iterator[Tensor], model: Any) -> tuple[Tensor, Any]:
    def loss_func(losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return losses.mean(), {"loss": losses.detach().mean()}

    return _byte_losses(model, next(batches)), loss_func


def _fit(model: Any, batches: Iterator[Tensor], steps: int) -> Iterator[float]:
    config = OptimizerConfig(lr=LEARNING_RATE, adam_beta2=0.95, weight_decay=0.1)
    optimizer = get_megatron_optimizer(config, [model])
    progress = trange(steps, unit="step", bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt}{postfix}")
    for step in progress:
        warmup, decay = min(1, (step + 1) / WARMUP_STEPS), math.cos(math.pi * step / steps)
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * warmup * (0.55 + 0.45 * decay)
        model.zero_grad_buffer()
        optimizer.zero_grad()
        (report,) = get_forward_backward_func()(
            forward_step_func=_forward_step,
            data_iterator=batches,
            model=model,
            num_microbatches=1,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
            forward_only=False,
        )
        optimizer.step()
        loss = report["loss"].item()
        progress.set_postfix_str(f"loss {loss:.2f}", refresh=False)
        yield loss


@torch.no_grad()
def _evaluate(model: Any, data: Tensor) -> float:
    windows = data.unfold(0, LENGTH + 1, LENGTH)
    spread = windows[:: math.ceil(len(windows) / HELD_OUT_WINDOWS)]
    return torch.cat([_byte_losses(model, batch) for batch in spread.split(BATCH)]).mean().item()


@torch.no_grad()
def _sample(model: Any, prompt: Tensor, length: int = 240, temperature: float = 0.7) -> str:
    tokens, generator = prompt.tolist(), torch.Generator().manual_seed(0)
    for _ in range(length):
        logits = model(torch.tensor([tokens[-LENGTH:]]).cuda(), None, None)[0, -1].cpu()
        tokens.append(int((logits / temperature).softmax(-1).multinomial(1, generator=generator)))
    # Sampled bytes must not be able to drive the terminal.
    text = bytes(tokens).decode(errors="replace")
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)

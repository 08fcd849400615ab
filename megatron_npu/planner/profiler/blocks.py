"""A model with one layer of each kind, cut into the blocks that a pipeline is made of."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from megatron.core import optimizer
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from megatron_npu.ops import flat
from megatron_npu.patching import shadowing
from megatron_npu.planner.profile import Block, Optimizer
from megatron_npu.planner.profiler.meters import largest, medians, memory_meter, now, timed


class Sample:
    """A GPT with one layer of each of `kinds`, whose parts can be measured one by one.

    It is wrapped as in training, so that gradients go straight to Megatron's buffers.
    """

    def __init__(self, gpt: GPTModel, kinds: list[str], gradients_in_fp32: bool) -> None:
        self.gpt = gpt.cuda()
        self.kinds = kinds
        config = gpt.config
        module = Float16Module(config, gpt) if config.bf16 or config.fp16 else gpt
        ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=gradients_in_fp32)
        self.ddp = DistributedDataParallel(config, ddp_config, module)

    def measure_blocks(
        self, batch: int, length: int, warm_up: int, repeats: int
    ) -> tuple[dict[str, Block], int]:
        """Return each block's time and memory, and the bytes that stay after they have run."""
        with memory_meter() as read:
            self._forwards(batch, length)
            stays = read()[0]
        parts = self._forwards(batch, length)
        # In turn, as a model runs them, so that none has the caches to itself.
        times = medians(
            lambda: [t for part, _ in parts.values() for t in _timed_passes(part)], warm_up, repeats
        )
        blocks = {}
        for index, (name, (forward, parameters)) in enumerate(parts.items()):
            experts = sum(p.numel() for key, p in parameters.items() if ".experts." in f".{key}")
            count = sum(parameter.numel() for parameter in parameters.values())
            small = _small(parameters.values())
            output, kept, extra = map(int, largest(_memory_of(forward)))
            blocks[name] = Block(
                forward=times[2 * index],
                backward=times[2 * index + 1],
                parameters=count,
                expert_parameters=experts,
                small_parameters=small,
                output=output,
                kept=kept,
                extra=extra,
            )
        return blocks, max(stays, 0)

    def _forwards(
        self, batch: int, length: int
    ) -> dict[str, tuple[Callable[[], Tensor], dict[str, Tensor]]]:
        """Return, for each block, a function that runs it alone, and its parameters.

        The whole model runs once first, to record the arguments that each block is called with.
        """
        gpt, decoder = self.gpt, self.gpt.decoder
        modules = {"embedding": gpt.embedding, **dict(zip(self.kinds, decoder.layers, strict=True))}
        modules["norm"] = decoder.final_layernorm
        generator = torch.default_generator.clone_state().manual_seed(0)  # tensor ranks must agree
        tokens = torch.randint(
            gpt.config.valid_vocab_size or gpt.vocab_size, (batch, length), generator=generator
        ).cuda()
        positions = torch.arange(length).repeat(batch, 1).cuda()
        calls: dict[str, Callable[[], Tensor]] = {}
        with ExitStack() as hooks, torch.no_grad():
            for name, module in modules.items():
                record = functools.partial(_record, calls, name)
                hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
            gpt(tokens, positions, None, labels=tokens)
            hidden = calls["norm"]()

        def head() -> Tensor:
            x = hidden.detach().requires_grad_()
            with shadowing(decoder, forward=lambda *args, **kwargs: x):
                return gpt(tokens, positions, None, decoder_input=x, labels=tokens)

        is_tied = gpt.share_embeddings_and_output_weights
        weight = gpt.shared_embedding_or_output_weight() if is_tied else gpt.output_layer.weight
        blocks = {name: (calls[name], dict(m.named_parameters())) for name, m in modules.items()}
        return blocks | {"head": (head, {"weight": weight})}

    def measure_optimizer(self, warm_up: int, repeats: int) -> Optimizer:
        """Return the time and the memory that Megatron's optimizer takes for each parameter."""
        config, ddp = self.gpt.config, self.ddp
        precision = {name: getattr(config, name) for name in ("bf16", "fp16", "params_dtype")}
        settings = optimizer.OptimizerConfig(
            lr=0.0, clip_grad=1.0, loss_scale=1.0 if config.fp16 else None, **precision
        )
        adam = optimizer.get_megatron_optimizer(settings, [ddp])
        buffers = [buffer.grad_data for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers)]

        def tend_buffers() -> None:
            ddp.zero_grad_buffer()
            adam.zero_grad()
            for gradients in buffers:
                gradients.add_(1.0).norm()  # as costly as scaling them, and so they get clipped

        tend_buffers()
        with memory_meter() as read:  # the first step needs most, since it moves the small ones
            adam.step()
            held, peak = read()
        buffer, step = medians(lambda: timed(tend_buffers, adam.step), warm_up, repeats)
        count = sum(parameter.numel() for parameter in ddp.parameters())
        return Optimizer(step / count, buffer / count, (peak - held) / _small(ddp.parameters()))


def _small(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters if parameter.numel() < flat.SMALL)


def _record(
    calls: dict[str, Callable[[], Tensor]],
    name: str,
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """A forward pre-hook: store in `calls` a function that repeats this call on a new graph."""

    def forward() -> Tensor:
        given = list(args)
        others = dict(kwargs)
        if "hidden_states" in others:
            others["hidden_states"] = others["hidden_states"].detach().requires_grad_()
        elif given and given[0].is_floating_point():
            given[0] = given[0].detach().requires_grad_()
        output = module(*given, **others)
        return output[0] if isinstance(output, tuple) else output

    calls.setdefault(name, forward)


def _timed_passes(forward: Callable[[], Tensor]) -> list[float]:
    start = now()
    output = forward()
    middle = now()
    output.backward(output.detach())
    return [middle - start, now() - middle]


def _memory_of(forward: Callable[[], Tensor]) -> list[int]:
    """Return the bytes of a block's output, those kept for backward, and the peak beyond that."""
    with memory_meter() as read:
        output = forward()
        kept = read()[0]
        output.backward(output.detach().clone())
        return [output.nbytes, max(kept, 0), max(read()[1] - kept, 0)]

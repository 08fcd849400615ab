"""An encoder with a parallel layout of its own, on the ranks of Megatron's model.

The two layouts exchange activations within the shortest runs of consecutive ranks that hold whole
replicas of both, so what a rank exchanges does not grow with the cluster.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core import optimizer, parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_npu import compat
from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.features.clipping import choose_clipping
from megatron_npu.features.mixed_layout.global_groups import GlobalGroups
from megatron_npu.features.mixed_layout.grid import Grid
from megatron_npu.layers.packed_seq_params import read_unpacked
from megatron_npu.ops.packing import held_rows
from megatron_npu.settings.options.sections import suggestion

if TYPE_CHECKING:
    from megatron.core.optimizer import ChainedOptimizer
    from megatron.core.transformer import TransformerConfig


class Encoder(nn.Module):
    """Runs a module under the layout that `config.module_layouts` gives for `name`.

    It takes and returns [positions, batch, ...] with all positions, as the decoder's rank holds
    them. `build(config, groups)` makes the module from a copy of `config` with the encoder's
    layout, and the keyword that gives Megatron's modules its process groups. Keep an Encoder out of
    the decoder's data-parallel wrapper.
    """

    def __init__(
        self,
        name: str,
        config: TransformerConfig,
        build: Callable[[Any, Any], nn.Module],
        seed: int = 1234,
    ) -> None:
        super().__init__()
        outer = parallel_state.get_tensor_model_parallel_world_size(), _context_ranks()
        self.config, sizes = _with_layout(name, config, *outer)
        run = math.lcm(math.prod(outer), math.prod(sizes))
        self._outer, self._own = Grid(*outer, run), Grid(*sizes, run)
        self.groups = self._own.model_groups()
        groups = self._own.arguments_for(TransformerBlock)
        self._globals = None if compat.HAS_GROUPS_PER_MODULE else GlobalGroups(*sizes)
        self._random_states = _seeded(seed, self.groups.tp.rank())
        with self._own_random_numbers(), self._own_layout():
            module = build(self.config, groups).cuda()
        for param in module.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(param)
            if compat.GRAD_NORM_USES_GLOBAL_TP_RANK:
                _count_once_in_norm(param, self.groups.tp.rank())
        self.module = module.to(self.config.params_dtype)
        # In a list, so that nn.Module does not register the wrapper and save the weights twice.
        self._parallel: list[DistributedDataParallel] = []

    def train_with(
        self, model: DistributedDataParallel, model_optimizer: ChainedOptimizer
    ) -> ChainedOptimizer:
        """Join the training of the decoder `model`, and return the optimizer of both."""
        if not isinstance(model, DistributedDataParallel):
            raise UnsupportedError("An Encoder trains beside Megatron's DDP, and not beside FSDP.")
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=model.ddp_config.grad_reduce_in_fp32,
            check_for_nan_in_grad=model.ddp_config.check_for_nan_in_grad,
            use_distributed_optimizer=model.ddp_config.use_distributed_optimizer,
        )
        self.config.calculate_per_token_loss = model.config.calculate_per_token_loss
        how = self._own.arguments_for
        with self._own_layout():
            groups = how(DistributedDataParallel)
            ddp = DistributedDataParallel(self.config, ddp_config, self.module, **groups)
        self._parallel = [ddp]
        self._finalizing = how(finalize_model_grads)
        finalize = model.config.finalize_model_grads_func or finalize_model_grads
        model.config.finalize_model_grads_func = functools.partial(self._finalize, finalize)
        build = optimizer.get_megatron_optimizer
        with self._own_layout():
            own = build(model_optimizer.config, [ddp], use_gloo_process_groups=False, **how(build))
        both = optimizer.ChainedOptimizer(
            model_optimizer.chained_optimizers + own.chained_optimizers
        )
        choose_clipping(both, model.config)
        return both

    def zero_grad_buffer(self) -> None:
        """Clear the encoder's gradients. Call it wherever the decoder's are cleared."""
        for ddp in self._parallel:
            ddp.zero_grad_buffer()

    def _finalize(
        self,
        finalize: Callable[..., None],
        model: Any,
        num_tokens: Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        finalize(model, num_tokens, **kwargs)  # which sums the tokens over the ranks, in place
        with self._own_layout():
            finalize_model_grads(self._parallel, **self._finalizing)
        if num_tokens is not None:
            self._parallel[0].scale_gradients(1.0 / num_tokens.clamp(min=1))

    def get_extra_state(self) -> dict[str, Tensor]:
        """Return the encoder's random state, so that its state dict holds that too."""
        return self._random_states

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self._random_states = state

    def forward(self, x: Tensor) -> Tensor:
        """Bring the samples into the encoder's layout, run it, and bring its output back."""
        outer, own = self._outer, self._own
        samples = x.shape[1] * outer.replicas.size()
        if samples % own.replicas.size():
            raise OptionError(
                f"{own.replicas.size()} replicas of the encoder cannot share {samples} samples. "
                "Raise the micro-batch size."
            )
        # Without per-token loss each data-parallel wrapper averages over its own ranks.
        ratio = (
            1 if self.config.calculate_per_token_loss else own.holders.size() / outer.holders.size()
        )
        x = _scaling_gradient(x, 1 / (ratio * outer.cp))
        x = _Exchange.apply(_padded(x, outer), outer.replicas, own.holders)
        x = _own_samples(x, own).index_select(0, _positions(len(x), own, x.device))
        with self._own_random_numbers():
            y = self._globals.run(self.module, x) if self._globals else self.module(x)
        y = _padded(_scaling_gradient(y, ratio), own)
        whole = y.new_zeros(len(y) * own.cp, *y.shape[1:])
        whole = whole.index_copy(0, _positions(len(whole), own, y.device), y)
        return _own_samples(_Exchange.apply(whole, own.holders, outer.holders), outer).contiguous()

    def _own_layout(self) -> AbstractContextManager[None]:
        """Put the encoder's groups into Megatron's globals, on a release that reads them there."""
        return self._globals.in_force() if self._globals else nullcontext()

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Use the encoder's random stream, because Megatron's follows the decoder's layout."""
        tracker = tensor_parallel.get_cuda_rng_tracker()
        theirs = tracker.get_states()
        tracker.set_states(theirs | self._random_states)
        try:
            yield
        finally:
            self._random_states = {name: tracker.get_states()[name] for name in self._random_states}
            tracker.set_states(theirs)


def _count_once_in_norm(param: Any, tensor_rank: int) -> None:
    """Have the encoder's first tensor rank count a replicated parameter, and not the decoder's."""
    if not param.tensor_model_parallel:
        param.tensor_model_parallel = True
        param.shared = tensor_rank > 0


def _context_ranks() -> int:
    return parallel_state.get_context_parallel_world_size()


def _with_layout(
    name: str, config: TransformerConfig, tp: int, cp: int
) -> tuple[TransformerConfig, tuple[int, int]]:
    """Return a copy of the config for the encoder, and its tensor and context parallel sizes."""
    config = copy.copy(config)
    layouts = config.module_layouts or {}
    if not (config.hetero_parallel or config.hetero_parallel_cp):
        layouts = {name: {"tp": tp, "cp": cp}}
    if name not in layouts:
        raise OptionError(f"module_layouts lacks {name!r}. {suggestion(name, layouts)}")
    stages = [layout.get("pp", 1) for layout in layouts.values()]
    if max(*stages, parallel_state.get_pipeline_model_parallel_world_size()) > 1:
        raise UnsupportedError("Mixed layouts have no pipeline stages. Set every pp to 1.")
    decoder = layouts.get("text_decoder", {})
    if (decoder.get("tp", tp), decoder.get("cp", cp)) != (tp, cp):
        raise OptionError(
            f"text_decoder has the layout {decoder}, but Megatron's is tp={tp}, cp={cp}. Make "
            "them agree."
        )
    tp, cp = layouts[name].get("tp", 1), layouts[name].get("cp", 1)
    if dist.get_world_size() % (tp * cp):
        raise OptionError(
            f"{name} has tp={tp} and cp={cp}, whose product does not divide the "
            f"{dist.get_world_size()} ranks. Choose smaller ones."
        )
    config.tensor_model_parallel_size = config.expert_tensor_parallel_size = tp
    config.context_parallel_size, config.sequence_parallel = cp, False
    if config.hetero_parallel_cp:
        config.cp_comm_type, config.context_parallel_algo = "a2a", None
    return config, (tp, cp)


def _seeded(seed: int, tensor_rank: int) -> dict[str, Tensor]:
    tracker = tensor_parallel.random.CudaRNGStatesTracker()
    tracker.add(tensor_parallel.random._MODEL_PARALLEL_RNG_TRACKER_NAME, seed + tensor_rank)
    return tracker.get_states()


def _positions(length: int, grid: Grid, device: torch.device) -> Tensor:
    if grid.cp == 1:
        return torch.arange(length, device=device)
    return held_rows(read_unpacked(length, grid.cp), grid.cp, grid.context_rank).index(device)


def _own_samples(x: Tensor, grid: Grid) -> Tensor:
    return x.chunk(grid.replicas.size(), 1)[grid.replicas.rank()]


def _padded(x: Tensor, grid: Grid) -> Tensor:
    """Widen a batch to all replicas' samples, with zeros in the places of the others'."""
    ranks, rank = grid.replicas.size(), grid.replicas.rank()
    return torch.cat([x if i == rank else torch.zeros_like(x) for i in range(ranks)], 1)


class _Exchange(torch.autograd.Function):
    """An all-reduce over the senders, and in backward over the receivers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, senders: ProcessGroup, receivers: ProcessGroup) -> Tensor:
        ctx.receivers = receivers
        return _summed(x, senders)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _summed(grad, ctx.receivers), None, None


def _summed(x: Tensor, group: ProcessGroup) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


def _scaling_gradient(x: Tensor, factor: float) -> Tensor:
    if x.requires_grad and factor != 1:
        x = x.view_as(x)
        x.register_hook(lambda grad: grad * factor)
    return x

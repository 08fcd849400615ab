"""The LoRA adapter of one linear layer, split over the tensor-parallel ranks as its weight is.

In a gated layer B is [2, width, r], for the gate and the up projection, so that each is split by
itself. In a grouped layer A and B have the local experts as a first axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, mappings
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_npu import compat
from megatron_npu.layers.grouped_linear import ExpertsLastFirst, GroupedLinear
from megatron_npu.ops.grouped_matmul import grouped_matmul
from megatron_npu.ops.groups import Groups

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.mapping import ShardedStateDict


NAMES = ("lora_A", "lora_B")

# A layer that `is_adaptable`. These have no common base that declares their attributes.
Linear = Any


def is_adaptable(layer: nn.Module) -> bool:
    is_parallel = isinstance(layer, (ColumnParallelLinear, RowParallelLinear, GroupedLinear))
    return is_parallel or _is_replicated(layer)


def _is_replicated(layer: Linear) -> bool:
    """Whether this is a TELinear, as for MLA's down projections, which every rank holds whole."""
    return getattr(layer, "is_replicated", False)


def add_adapter(layer: Linear, seeds: Sequence[int], is_gated: bool) -> None:
    """Give a layer its A and B, and a hook that adds their update to its output.

    B starts at zero. A starts as PEFT's does, from one of `seeds` per expert, and so is the same in
    any parallel layout.
    """
    config, group = layer.config, _group(layer)
    is_grouped, is_expert = isinstance(layer, GroupedLinear), layer.is_expert
    weight = layer.weight0 if is_grouped else layer.weight
    outputs, inputs = weight.shape
    down = torch.stack([_initial_down(layer, inputs, seed) for seed in seeds])
    up_shape = (2, outputs // 2) if is_gated else (outputs,)
    up = torch.zeros(len(seeds), *up_shape, config.lora_r)
    for name, stack in zip(NAMES, (down, up), strict=True):
        value = stack if is_grouped else stack[0]
        parameter: Any = nn.Parameter(value.to(weight.device, weight.dtype))
        is_split = name in _split_axes(layer)
        parameter.allreduce = getattr(weight, "allreduce", True)
        parameter.sequence_parallel = config.sequence_parallel and not (is_split or is_expert)
        # Experts that are not split differ from rank to rank, so each counts in the norm.
        parameter.tensor_model_parallel = is_split or (is_expert and group.size() == 1)
        parameter.partition_dim = _split_axes(layer).get(name, -1)
        parameter.partition_stride = 1
        layer.register_parameter(name, parameter)
    if _holds_its_norm(layer):
        layer.return_layernorm_output = True
    layer.register_forward_hook(_add_update)


def _initial_down(layer: Linear, inputs: int, seed: int) -> Tensor:
    """Draw the whole of A, and return this rank's shard, which has `inputs` columns."""
    group = _group(layer)
    shards = group.size() if "lora_A" in _split_axes(layer) else 1
    generator = torch.default_generator.clone_state().manual_seed(seed)
    uniform = torch.rand(layer.config.lora_r, inputs * shards, generator=generator)
    whole = (2 * uniform - 1) / math.sqrt(inputs * shards)
    return whole.chunk(shards, 1)[group.rank() % shards]


def _holds_its_norm(layer: Linear) -> bool:
    """Whether the layer normalizes its own input. The adapter then needs the norm's output."""
    return hasattr(layer, "return_layernorm_output")


def _group(layer: Linear) -> ProcessGroup:
    return (
        layer._tp_group if isinstance(layer, GroupedLinear) else compat.tensor_parallel_group(layer)
    )


def _is_column(layer: Linear) -> bool:
    return (
        isinstance(layer, ColumnParallelLinear) or getattr(layer, "parallel_mode", "") == "column"
    )


def _split_axes(layer: Linear) -> dict[str, int]:
    """Name the one of A and B that is split over the ranks, with the axis of the split."""
    if _is_replicated(layer):
        return {}
    return {"lora_B": -2} if _is_column(layer) else {"lora_A": -1}


def _add_update(
    layer: Linear, inputs: tuple[Any, ...], outputs: tuple[Any, ...]
) -> tuple[Any, Any]:
    """A forward hook that adds (alpha / r) BAx to the layer's output."""
    x, (output, bias) = inputs[0], outputs[:2]
    if _holds_its_norm(layer):
        output, x = (output, outputs[2]) if layer.te_return_bias else output
    if isinstance(layer, GroupedLinear):
        update = _grouped_update(layer, x, Groups.of(inputs[1], x.device))
    else:
        down, up = _matrices(layer)
        update = F.linear(_exchanged(layer, F.linear(x, down)), up.flatten(0, -2))
    return output.add(update, alpha=layer.config.lora_alpha / layer.config.lora_r), bias


def _exchanged(layer: Linear, narrow: Tensor) -> Tensor:
    """Do the layer's collective between A and B, where the tensor is only r wide."""
    # The dispatcher communicates for experts.
    if layer.is_expert or _is_replicated(layer) or _group(layer).size() == 1:
        return narrow
    if _is_column(layer) and layer.sequence_parallel:
        exchange = mappings.gather_from_sequence_parallel_region
    elif _is_column(layer):
        exchange = mappings.copy_to_tensor_model_parallel_region
    elif layer.sequence_parallel:
        exchange = mappings.reduce_scatter_to_sequence_parallel_region
    else:
        exchange = mappings.reduce_from_tensor_model_parallel_region
    return compat.communicate(exchange, narrow, _group(layer))


def _grouped_update(layer: Linear, x: Tensor, groups: Groups) -> Tensor:
    down, up = _matrices(layer)
    for stack in (down, up.flatten(1, -2)):
        stack = stack.flip(0) if isinstance(groups, ExpertsLastFirst) else stack
        x = grouped_matmul(x, stack.mT, groups, fused=layer.fused)
    return x


def _matrices(layer: Linear) -> list[Tensor]:
    """Return A and B. In an expert, the one that is not split all-reduces its gradient.

    Megatron sums no gradient over an expert's tensor-parallel ranks.
    """
    group, matrices = _group(layer), []
    for name in NAMES:
        matrix = getattr(layer, name)
        if layer.is_expert and group.size() > 1 and name not in _split_axes(layer):
            matrix = _SummedGradient.apply(matrix, group)
        matrices.append(matrix)
    return matrices


class _SummedGradient(torch.autograd.Function):
    """The identity, with an all-reduce in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad, group=ctx.group)
        return grad, None


def sharded_adapter(
    layer: Linear, state: ShardedStateDict, prefix: str, sharded_offsets: tuple[Any, ...]
) -> ShardedStateDict:
    """Return the checkpoint entries of a layer's adapter, or none if it has no adapter.

    `state` holds the layer's other entries. The adapter has the same replicas as the weight.
    """
    if "lora_A" not in layer._parameters:
        return {}
    is_grouped, group, depth = isinstance(layer, GroupedLinear), _group(layer), len(sharded_offsets)
    replica = state[prefix + ("weight0" if is_grouped else "weight")].replica_id[2]
    entries = {}
    for name in NAMES:
        matrix, offsets = getattr(layer, name), list(sharded_offsets)
        if is_grouped:
            offsets.append((depth, layer._ep_group.rank(), layer._ep_group.size()))
        is_split = name in _split_axes(layer)
        if is_split:
            axis = depth + matrix.dim() + _split_axes(layer)[name]
            offsets.append((axis, group.rank(), group.size()))
        entries[prefix + name] = ShardedTensor.from_rank_offsets(
            prefix + name,
            matrix,
            *offsets,
            replica_id=(0, 0 if is_split else group.rank(), replica),
            prepend_axis_num=depth,
        )
    return entries

"""The adapter of one linear layer, split over the tensor ranks as its weight is.

B of a gated layer is [2, width, r], gate and up, so that it is split within each. A grouped layer's
A and B have the local experts as a first axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, mappings
from torch import Tensor, nn

from megatron_npu.core.extensions.transformer_engine.grouped_linear import (
    ExpertsLastFirst,
    TEGroupedLinear,
)
from megatron_npu.core.extensions.transformer_engine.layers import TELayerNormColumnParallelLinear
from megatron_npu.core.parallel_state import tensor_parallel_group
from megatron_npu.ops.grouped_matmul import grouped_matmul
from megatron_npu.ops.groups import Groups
from megatron_npu.patching import Patcher
from megatron_npu.patching.patcher import wrapped
from megatron_npu.patching.signatures import taken_by

ADAPTABLE = (ColumnParallelLinear, RowParallelLinear, TEGroupedLinear)
NAMES = ("lora_A", "lora_B")


def add_adapter(layer: Any, seeds: Sequence[int], is_gated: bool) -> None:
    """A starts as PEFT's does, from a seed per expert and so the same in any layout. B is zero."""
    is_grouped, group, config = isinstance(layer, TEGroupedLinear), _group(layer), layer.config
    weight = layer.weight0 if is_grouped else layer.weight
    outputs, inputs = weight.shape
    shards = 1 if _is_column(layer) else group.size()

    def start(seed: int) -> Tensor:
        uniform = torch.rand(
            config.lora_r,
            inputs * shards,
            generator=torch.default_generator.clone_state().manual_seed(seed),
        )
        return ((2 * uniform - 1) / math.sqrt(inputs * shards)).chunk(shards, 1)[
            group.rank() % shards
        ]

    down = torch.stack([start(seed) for seed in seeds])
    up = torch.zeros(len(seeds), *((2, outputs // 2) if is_gated else (outputs,)), config.lora_r)
    is_expert = is_grouped or layer.is_expert
    for name, value in zip(NAMES, (down, up), strict=True):
        parameter = nn.Parameter(
            (value if is_grouped else value[0]).to(weight.device, weight.dtype)
        )
        is_split = name in _split_axes(layer)
        vars(parameter).update(
            allreduce=getattr(weight, "allreduce", True),
            sequence_parallel=config.sequence_parallel and not (is_split or is_expert),
            # Experts that are not split differ from rank to rank, so each counts in the norm.
            tensor_model_parallel=is_split or (is_expert and group.size() == 1),
            partition_dim=_split_axes(layer).get(name, -1),
            partition_stride=1,
        )
        layer.register_parameter(name, parameter)
    if isinstance(layer, TELayerNormColumnParallelLinear):
        layer.return_layernorm_output = True
    layer.register_forward_hook(_add_update)


def _group(layer: Any) -> Any:
    return layer._tp_group if isinstance(layer, TEGroupedLinear) else tensor_parallel_group(layer)


def _is_column(layer: Any) -> bool:
    return (
        isinstance(layer, ColumnParallelLinear) or getattr(layer, "parallel_mode", "") == "column"
    )


def _split_axes(layer: Any) -> dict[str, int]:
    return {"lora_B": -2} if _is_column(layer) else {"lora_A": -1}


def _add_update(layer: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> tuple[Any, Any]:
    x, (output, bias) = inputs[0], outputs[:2]
    if isinstance(layer, TELayerNormColumnParallelLinear):
        output, x = (output, outputs[2]) if layer.te_return_bias else output
    if isinstance(layer, TEGroupedLinear):
        update = _grouped_update(layer, x, Groups.of(inputs[1], x.device))
    else:
        down, up = _matrices(layer, is_expert=layer.is_expert)
        update = F.linear(_exchanged(layer, F.linear(x, down)), up.flatten(0, -2))
    return output.add(update, alpha=layer.config.lora_alpha / layer.config.lora_r), bias


def _exchanged(layer: Any, narrow: Tensor) -> Tensor:
    """What the layer does with its input or its output, done at the width r."""
    if layer.is_expert or _group(layer).size() == 1:  # the dispatcher communicates for experts
        return narrow
    exchange = {
        (True, True): mappings.gather_from_sequence_parallel_region,
        (True, False): mappings.copy_to_tensor_model_parallel_region,
        (False, True): mappings.reduce_scatter_to_sequence_parallel_region,
        (False, False): mappings.reduce_from_tensor_model_parallel_region,
    }[_is_column(layer), bool(layer.sequence_parallel)]
    return exchange(narrow, **taken_by(exchange, group=_group(layer)))


def _grouped_update(layer: Any, x: Tensor, groups: Groups) -> Tensor:
    down, up = _matrices(layer, is_expert=True)
    for stack in (down, up.flatten(1, -2)):
        stack = stack.flip(0) if isinstance(groups, ExpertsLastFirst) else stack
        x = grouped_matmul(x, stack.mT, groups, fused=layer.fused)
    return x


def _matrices(layer: Any, is_expert: bool) -> list[Tensor]:
    """Megatron sums no gradient over an expert's tensor ranks, and the whole matrix needs that."""
    group, matrices = _group(layer), []
    for name in NAMES:
        matrix = getattr(layer, name)
        if is_expert and group.size() > 1 and name not in _split_axes(layer):
            matrix = _SummedGradient.apply(matrix, group)
        matrices.append(matrix)
    return matrices


class _SummedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        dist.all_reduce(grad := grad.clone(memory_format=torch.contiguous_format), group=ctx.group)
        return grad, None


def sharded_state_dict(
    original: Callable[..., dict[str, Any]],
    self: Any,
    prefix: str = "",
    sharded_offsets: tuple[Any, ...] = (),
    metadata: Any = None,
) -> dict[str, Any]:
    state = original(self, prefix, sharded_offsets, metadata)
    if "lora_A" not in self._parameters:
        return state
    is_grouped, group, depth = isinstance(self, TEGroupedLinear), _group(self), len(sharded_offsets)
    replica = state[prefix + ("weight0" if is_grouped else "weight")].replica_id[2]
    for name in NAMES:
        matrix, offsets = getattr(self, name), list(sharded_offsets)
        if is_grouped:
            offsets.append((depth, self._ep_group.rank(), self._ep_group.size()))
        if is_split := name in _split_axes(self):
            offsets.append(
                (depth + matrix.dim() + _split_axes(self)[name], group.rank(), group.size())
            )
        state[prefix + name] = ShardedTensor.from_rank_offsets(
            prefix + name,
            matrix,
            *offsets,
            replica_id=(0, 0 if is_split else group.rank(), replica),
            prepend_axis_num=depth,
        )
    return state


def patch(patcher: Patcher) -> None:
    why = "A layer's adapter is saved with it, in shards"
    for layer in ("ColumnParallelLinear", "RowParallelLinear"):
        target = f"megatron.core.tensor_parallel.layers.{layer}.sharded_state_dict"
        patcher.wrap(target, sharded_state_dict, why=why)
    patcher.assign(
        TEGroupedLinear,
        "sharded_state_dict",
        wrapped(TEGroupedLinear.sharded_state_dict, sharded_state_dict),
    )

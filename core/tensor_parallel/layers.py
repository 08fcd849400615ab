"""The vocab-parallel embedding and the parallel linear layers.

They run without apex and without host syncs, and call on MC2, LoRA and the embedding's options.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron.core.tensor_parallel import mappings
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from torch import Tensor

from megatron_npu import compat
from megatron_npu.features import embedding_options, mc2
from megatron_npu.features.lora.layers import sharded_adapter
from megatron_npu.ops.embedding import embedding
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.stubs import weight_gradient

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.mapping import ShardedStateDict
    from megatron.core.tensor_parallel import (
        ColumnParallelLinear,
        RowParallelLinear,
        VocabParallelEmbedding,
    )


def embedding_forward(self: VocabParallelEmbedding, input_: Tensor) -> Tensor:
    """Look up this rank's tokens, multiply the others' rows by zero, and sum over the ranks."""
    is_sharded = self.num_embeddings_per_partition < self.num_embeddings
    rows = input_
    if is_sharded:
        here = (input_ >= self.vocab_start_index) & (input_ < self.vocab_end_index)
        rows = (input_ - self.vocab_start_index) * here
    # Indexing has the deterministic backward.
    output = self.weight[rows] if self.deterministic_mode else embedding(rows, self.weight)
    if is_sharded:
        output = output * here.unsqueeze(-1)
    group = compat.tensor_parallel_group(self)
    if self.reduce_scatter_embeddings:
        sequence_first = output.transpose(0, 1).contiguous()
        return mappings.reduce_scatter_to_sequence_parallel_region(sequence_first, group=group)
    return compat.communicate(mappings.reduce_from_tensor_model_parallel_region, output, group)


def embedding_state_dict(
    original: Callable[..., ShardedStateDict],
    self: VocabParallelEmbedding,
    prefix: str = "",
    sharded_offsets: tuple[Any, ...] = (),
    metadata: dict[str, Any] | None = None,
) -> ShardedStateDict:
    """Describe the embedding's shards, and those of its norm if it has one."""
    state = original(self, prefix, sharded_offsets, metadata)
    state.update(embedding_options.sharded_norm(self, prefix, sharded_offsets, metadata))
    return state


def column_forward(
    original: Callable[..., Any],
    self: ColumnParallelLinear,
    input_: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Run a column-parallel layer, with its all-gather fused into the GEMM under MC2."""
    if self.sequence_parallel:  # MLA without norms passes a slice, which HCCL cannot gather
        input_ = input_.contiguous()
    # A caller that passes more, as for the output layer, wants more than the GEMM.
    if mc2.applies_to_column(self) and all(extra is None for extra in (*args, *kwargs.values())):
        return mc2.column_forward(self, input_)
    return original(self, input_, *args, **kwargs)


def row_forward(
    original: Callable[..., Any], self: RowParallelLinear, input_: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Run a row-parallel layer, with its reduce-scatter fused into the GEMM under MC2."""
    if mc2.applies(self):
        return mc2.row_forward(self, input_)
    output, bias = original(self, input_)
    if self.is_expert and bias is not None and compat.EXPERT_ADDS_BIAS_IN_PLACE:
        output = output.clone()  # autograd forbids writing to the view that Megatron returns
    return output, bias


def linear_state_dict(
    original: Callable[..., ShardedStateDict],
    self: ColumnParallelLinear | RowParallelLinear,
    prefix: str = "",
    sharded_offsets: tuple[Any, ...] = (),
    metadata: dict[str, Any] | None = None,
) -> ShardedStateDict:
    """Describe a linear layer's shards, and those of its LoRA adapter if it has one."""
    state = original(self, prefix, sharded_offsets, metadata)
    state.update(sharded_adapter(self, state, prefix, sharded_offsets))
    return state


def linear_with_frozen_weight(
    original: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Run a linear layer whose weight is frozen, and add a trained bias where autograd sees it."""
    if bias is None or not bias.requires_grad:
        return original(input, weight, bias, *args, **kwargs)
    return original(input, weight, None, *args, **kwargs) + bias


def _marking_the_shard(
    dim: int,
    original: Callable[..., None],
    self: VocabParallelEmbedding | ColumnParallelLinear | RowParallelLinear,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Build a layer, and mark its weight as split along `dim` even if it is not initialised."""
    original(self, *args, **kwargs)
    if self.weight is not None and not hasattr(self.weight, "tensor_model_parallel"):
        set_tensor_model_parallel_attributes(self.weight, True, dim, 1)


def patch(patcher: Patcher) -> None:
    module = "megatron.core.tensor_parallel.layers"
    sharded = {"VocabParallelEmbedding": 0, "ColumnParallelLinear": 0, "RowParallelLinear": 1}
    for layer, dim in sharded.items():
        patcher.wrap(
            f"{module}.{layer}.__init__",
            functools.partial(_marking_the_shard, dim),
            why="Without initialisation, the gradient norm would count one shard of each weight",
            releases=Releases(before="0.19"),
        )
    patcher.replace(
        f"{module}.VocabParallelEmbedding.forward",
        embedding_forward,
        why="Assigning through a boolean mask is a host sync",
    )
    patcher.wrap(
        f"{module}.VocabParallelEmbedding.sharded_state_dict",
        embedding_state_dict,
        why="The embedding's norm is saved with it",
    )
    patcher.wrap(
        f"{module}.ColumnParallelLinear.forward",
        column_forward,
        why="--use-mc2 fuses the GEMM with its all-gather",
    )
    patcher.wrap(
        f"{module}.RowParallelLinear.forward",
        row_forward,
        why="--use-mc2 fuses the GEMM with its reduce-scatter, and experts may have biases",
    )
    for layer in ("ColumnParallelLinear", "RowParallelLinear"):
        patcher.wrap(
            f"{module}.{layer}.sharded_state_dict",
            linear_state_dict,
            why="A layer's adapter is saved with it, in shards",
        )
    patcher.wrap(
        f"{module}.linear_with_frozen_weight",
        linear_with_frozen_weight,
        why="Upstream gives no gradient to a trained bias beside a frozen weight",
    )
    patcher.supply(
        module,
        {"fused_weight_gradient_mlp_cuda": weight_gradient, "_grad_accum_fusion_available": True},
        why="Gradient accumulation fusion without apex",
    )
    patcher.rebind(
        f"{module}.linear_with_grad_accumulation_and_async_allreduce.warned",
        patcher.backend.name != "cuda",
        why="Advice on CUDA_DEVICE_MAX_CONNECTIONS is for the cuda backend only",
    )

"""The vocab-parallel embedding, and what the parallel linear layers expect of apex."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core.tensor_parallel import mappings
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from torch import Tensor

from megatron_npu.ops.embedding import embedding
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.stubs import weight_gradient


def embedding_forward(self: Any, input_: Tensor) -> Tensor:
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
    group = {"group": self.tp_group} if hasattr(self, "tp_group") else {}
    if self.reduce_scatter_embeddings:
        sequence_first = output.transpose(0, 1).contiguous()
        return mappings.reduce_scatter_to_sequence_parallel_region(sequence_first, **group)
    return mappings.reduce_from_tensor_model_parallel_region(output, **group)


def linear_with_frozen_weight(
    original: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if bias is None or not bias.requires_grad:
        return original(input, weight, bias, *args, **kwargs)
    return original(input, weight, None, *args, **kwargs) + bias


def _marking_the_shard(
    dim: int, original: Callable[..., None], self: Any, *args: Any, **kwargs: Any
) -> None:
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
        why="Assigning through a boolean mask makes the host wait",
    )
    patcher.wrap(
        f"{module}.linear_with_frozen_weight",
        linear_with_frozen_weight,
        why="Stock gives no gradient to a trained bias beside a frozen weight",
    )
    patcher.add(
        module,
        {"fused_weight_gradient_mlp_cuda": weight_gradient, "_grad_accum_fusion_available": True},
        why="Gradient accumulation fusion without apex",
    )
    patcher.add(
        f"{module}.linear_with_grad_accumulation_and_async_allreduce",
        {} if patcher.backend.name == "cuda" else {"warned": True},
        why="Advice on CUDA_DEVICE_MAX_CONNECTIONS is for the cuda backend only",
    )

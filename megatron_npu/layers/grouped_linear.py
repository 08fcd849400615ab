"""One linear layer per local expert, computed in one grouped GEMM.

Parameter names, their order and the checkpoint keys are those of Transformer Engine's (TE's)
GroupedLinear, so that checkpoints move between the two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_npu import compat
from megatron_npu.errors import UnsupportedError
from megatron_npu.layers.extra_state import ExtraState
from megatron_npu.ops.delayed import DelayedWork
from megatron_npu.ops.grouped_matmul import grouped_linear
from megatron_npu.ops.groups import Groups
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig

# The settings under which Megatron calls the experts' `backward_dw`.
_DELAYING = ("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad")


class ExpertsLastFirst(Groups):
    """The counts of tokens per expert, from the last local expert to the first.

    Megatron's buffers hold parameters in that order. With the tokens in the same order, the
    experts' weights form one tensor for the grouped GEMM, with no copy.
    """

    def tolist(self) -> ExpertsLastFirst:
        return self  # Megatron's experts ask for a list, which would be a host sync


class GroupedLinear(ExtraState):
    """The linear layers of all local experts. A subclass says along which axis they are split.

    Under expert tensor parallelism it holds a shard of each weight. It does not communicate,
    because the token dispatcher does.
    """

    parallel_mode: ClassVar[str | None] = None
    _tp_axes: ClassVar[dict[str, int]] = {}
    is_expert = True

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        skip_bias_add: bool,
        pg_collection: ProcessGroupCollection | None = None,
        **placement: Any,
    ) -> None:
        super().__init__()
        self.config, self.num_gemms, self.use_bias = config, num_gemms, bias
        self.return_bias = self.te_return_bias = skip_bias_add and bias
        self.fused = options.fuses(config, "grouped_matmul")
        self._ep_group, self._tp_group, self._dp_group = _expert_groups(pg_collection)
        if self.parallel_mode is None and self._tp_group.size() > 1:
            raise UnsupportedError(
                "Grouped layers that split no weight need expert_tensor_parallel_size=1."
            )
        for index in range(num_gemms):
            expert = self._one_expert(input_size, output_size, init_method)
            for name, parameter in expert.named_parameters():
                self.register_parameter(f"{name}{index}", parameter)
        self.out_features, self.in_features = expert.weight.shape
        self._delayed = DelayedWork()
        self._pack()
        mark_replicas(self, config)  # a host's adapters are built after the MoE layer

    def forward(self, x: Tensor, m_splits: Groups | Tensor | Sequence[int]) -> tuple[Tensor, Any]:
        """Multiply each expert's rows of `x`, which `m_splits` counts, by that expert's weight."""
        groups = Groups.of(m_splits, x.device)
        is_delayed = any(options.get(self.config, name) for name in _DELAYING)
        self._delayed.accept(self._each("weight"), is_delayed)
        output = grouped_linear(
            x,
            in_order_of(groups, self._each("weight")),
            groups,
            accumulate=self.config.gradient_accumulation_fusion,
            fused=self.fused,
        )
        if self.te_return_bias:
            return output, self._each("bias")
        if self.use_bias:
            output = output + bias_of_rows(self._each("bias"), groups, len(x))
        return output, None

    def backward_dw(self) -> None:
        """Compute the weights' gradients that backward has delayed."""
        self._delayed.run()

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[Any, ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Describe the experts' shards for a distributed checkpoint.

        The experts of all ranks share a key and differ in an offset, as sequential experts do.
        """
        metadata = metadata or {}
        groups = compat.sharding_keywords(
            make_sharded_tensors_for_checkpoint, self._tp_group, metadata.get("dp_cp_group")
        )
        kinds = ("weight", "bias") if self.use_bias else ("weight",)
        experts = self._ep_group.size() * self.num_gemms
        state = {}
        for index in range(self.num_gemms):
            expert = self._ep_group.rank() * self.num_gemms + index
            key, offsets = prefix, (*sharded_offsets, (len(sharded_offsets), expert, experts))
            if metadata.get("singleton_local_shards"):
                key, offsets = f"{expert}.{prefix}", sharded_offsets
            own = {kind: getattr(self, f"{kind}{index}") for kind in kinds} | {"_extra_state": None}
            shards = make_sharded_tensors_for_checkpoint(own, "", self._tp_axes, offsets, **groups)
            replace_prefix_for_sharding(shards, "", key)
            for kind, shard in shards.items():
                shard.replica_id = (*shard.replica_id[:2], self._dp_group.rank())
                # TE leaves the number off the first expert's extra state.
                suffix = "" if kind == "_extra_state" and index == 0 else str(index)
                state[f"{prefix}{kind}{suffix}"] = shard
        return state

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for index in range(1, self.num_gemms):
            state_dict.pop(f"{prefix}_extra_state{index}", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _each(self, kind: str) -> list[Any]:
        return [getattr(self, f"{kind}{index}") for index in range(self.num_gemms)]

    def _one_expert(
        self, input_size: int, output_size: int, init_method: Callable[[Tensor], Any]
    ) -> Any:
        """Build one of Megatron's layers, which shards and initialises an expert's parameters."""
        layer = RowParallelLinear if self.parallel_mode == "row" else ColumnParallelLinear
        return layer(
            input_size,
            output_size,
            config=self.config,
            init_method=init_method,
            bias=self.use_bias,
            skip_bias_add=True,
            is_expert=True,
            **compat.linear_keywords(layer, self._tp_group),
        )

    def _pack(self) -> None:
        """Lay the weights out as the distributed optimizer will: in one block, the last first."""
        weights = self._each("weight")[::-1]
        block = torch.stack([weight.data for weight in weights])
        for weight, place in zip(weights, block, strict=True):
            weight.data = place

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self._each("weight")[0].data_ptr()
        super()._apply(fn, recurse)
        if self._each("weight")[0].data_ptr() != before:  # converted, each into its own memory
            self._pack()
        return self


def mark_replicas(experts: Any, config: TransformerConfig) -> None:
    """Before 0.19 Megatron overlooks that experts of another tensor size have other replicas."""
    if (size := config.expert_tensor_parallel_size) == config.tensor_model_parallel_size:
        return
    for module in experts.modules():
        if hasattr(module, "explicit_expert_comm"):  # or 0.12 sums over attention's ranks
            module.explicit_expert_comm = True
    for parameter in experts.parameters():
        parameter.allreduce = parameter.sequence_parallel = False
        if size == 1:  # then no bias is a duplicate, to be left out of the gradient norm
            parameter.tensor_model_parallel = True


def in_order_of(groups: Groups, per_expert: list[Tensor]) -> list[Tensor]:
    """Put a list with one entry per local expert into the order in which `groups` counts rows."""
    return per_expert[::-1] if isinstance(groups, ExpertsLastFirst) else per_expert


def bias_of_rows(biases: list[Tensor], groups: Groups, rows: int) -> Tensor:
    """Return [rows, width]: for each row, the bias of the expert that it belongs to."""
    return torch.stack(in_order_of(groups, biases)).index_select(0, groups.index_of_rows(rows))


def _expert_groups(
    collection: ProcessGroupCollection | None,
) -> tuple[ProcessGroup, ProcessGroup, ProcessGroup]:
    if collection is not None:
        return collection.ep, collection.expt_tp, collection.expt_dp
    return (
        parallel_state.get_expert_model_parallel_group(),
        parallel_state.get_expert_tensor_parallel_group(),
        parallel_state.get_expert_data_parallel_group(),
    )

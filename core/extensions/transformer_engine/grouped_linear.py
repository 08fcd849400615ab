"""A linear layer per local expert, with the names, order and checkpoint keys of TE's."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from megatron_npu.core.extensions.transformer_engine.layers import ExtraState
from megatron_npu.ops.grouped_matmul import grouped_linear
from megatron_npu.ops.groups import Groups
from megatron_npu.patching.signatures import taken_by
from megatron_npu.settings import options


class ExpertsLastFirst(Groups):
    """Tokens per expert, from the last local expert to the first.

    Megatron's buffers hold parameters in that order, and only so are the weights one tensor.
    """

    def tolist(self) -> "ExpertsLastFirst":
        return self  # Megatron's experts ask for a list, which would wait for the device


class TEGroupedLinear(ExtraState):
    """Under expert tensor parallelism it holds a shard; the token dispatcher communicates."""

    parallel_mode: ClassVar[str]
    _tp_axes: ClassVar[dict[str, int]]

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        skip_bias_add: bool,
        pg_collection: Any = None,
        **placement: Any,
    ) -> None:
        super().__init__()
        self.config, self.num_gemms, self.use_bias = config, num_gemms, bias
        self.return_bias = self.te_return_bias = skip_bias_add and bias
        self.fused = options.fuses(config, "grouped_matmul")
        self._ep_group, self._tp_group, self._dp_group = _expert_groups(pg_collection)
        for index in range(num_gemms):
            expert = self._one_expert(input_size, output_size, init_method)
            for name, parameter in expert.named_parameters():
                self.register_parameter(f"{name}{index}", parameter)
        self.out_features, self.in_features = expert.weight.shape
        self._pack()

    def forward(self, x: Tensor, m_splits: Groups | Tensor | Sequence[int]) -> tuple[Tensor, Any]:
        groups = Groups.of(m_splits, x.device)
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

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """The experts of all ranks share a key and differ in an offset, as sequential ones do."""
        metadata, state = metadata or {}, {}
        groups = taken_by(
            make_sharded_tensors_for_checkpoint,
            tp_group=self._tp_group,
            dp_cp_group=metadata.get("dp_cp_group"),
        )
        for index in range(self.num_gemms):
            expert = self._ep_group.rank() * self.num_gemms + index
            experts = self._ep_group.size() * self.num_gemms
            key, offsets = prefix, (*sharded_offsets, (len(sharded_offsets), expert, experts))
            if metadata.get("singleton_local_shards"):
                key, offsets = f"{expert}.{prefix}", sharded_offsets
            kinds = ("weight", "bias") if self.use_bias else ("weight",)
            own = {kind: getattr(self, f"{kind}{index}") for kind in kinds} | {"_extra_state": None}
            shards = make_sharded_tensors_for_checkpoint(own, "", self._tp_axes, offsets, **groups)
            replace_prefix_for_sharding(shards, "", key)
            for kind, shard in shards.items():
                shard.replica_id = (*shard.replica_id[:2], self._dp_group.rank())
                state[f"{prefix}{kind}{'' if (kind, index) == ('_extra_state', 0) else index}"] = (
                    shard
                )
        return state

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for index in range(1, self.num_gemms):
            state_dict.pop(f"{prefix}_extra_state{index}", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _each(self, kind: str) -> list[Any]:
        return [getattr(self, f"{kind}{index}") for index in range(self.num_gemms)]

    def _one_expert(self, input_size: int, output_size: int, init_method: Any) -> Any:
        """Megatron's own layer shards and initialises the parameters, as for sequential experts."""
        layer = ColumnParallelLinear if self.parallel_mode == "column" else RowParallelLinear
        return layer(
            input_size,
            output_size,
            config=self.config,
            init_method=init_method,
            bias=self.use_bias,
            skip_bias_add=True,
            is_expert=True,
            **taken_by(layer.__init__, input_is_parallel=True, tp_group=self._tp_group),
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


class TEColumnParallelGroupedLinear(TEGroupedLinear):
    parallel_mode = "column"
    _tp_axes: ClassVar = {"weight": 0, "bias": 0}


class TERowParallelGroupedLinear(TEGroupedLinear):
    parallel_mode = "row"
    _tp_axes: ClassVar = {"weight": 1}


def in_order_of(groups: Groups, per_expert: list[Tensor]) -> list[Tensor]:
    return per_expert[::-1] if isinstance(groups, ExpertsLastFirst) else per_expert


def bias_of_rows(biases: list[Tensor], groups: Groups, rows: int) -> Tensor:
    return torch.stack(in_order_of(groups, biases)).index_select(0, groups.index_of_rows(rows))


def _expert_groups(collection: Any) -> tuple[Any, Any, Any]:
    if collection is not None:
        return collection.ep, collection.expt_tp, collection.expt_dp
    return (
        parallel_state.get_expert_model_parallel_group(),
        parallel_state.get_expert_tensor_parallel_group(),
        parallel_state.get_expert_data_parallel_group(),
    )

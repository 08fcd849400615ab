"""The grouped linear layers of experts, under the names of Transformer Engine's (TE's)."""

from typing import Any, ClassVar

from megatron_npu.features.lora.layers import sharded_adapter
from megatron_npu.layers.grouped_linear import GroupedLinear


class TEGroupedLinear(GroupedLinear):
    """The base by which Megatron and its hosts recognise grouped experts. It splits no weight."""

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[Any, ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        return self._sharded_state_dict_grouped(None, prefix, sharded_offsets, metadata)

    def _sharded_state_dict_grouped(
        self,
        tp_axis_map: object,
        prefix: str = "",
        sharded_offsets: tuple[Any, ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Describe the experts' shards, and those of the layer's LoRA adapter if it has one.

        Hosts call this by its name in Megatron. Our layers know their own `tp_axis_map`.
        """
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        state.update(sharded_adapter(self, state, prefix, sharded_offsets))
        return state


class TEColumnParallelGroupedLinear(TEGroupedLinear):
    """The experts' first linear layer, whose outputs are split over the tensor-parallel ranks."""

    parallel_mode = "column"
    _tp_axes: ClassVar = {"weight": 0, "bias": 0}


class TERowParallelGroupedLinear(TEGroupedLinear):
    """The experts' second linear layer, whose inputs are split over the tensor-parallel ranks."""

    parallel_mode = "row"
    _tp_axes: ClassVar = {"weight": 1}

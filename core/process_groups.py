"""A layer's process groups, which Megatron 0.12 keeps in globals and later ones on the layer."""

from typing import Any

from megatron.core import parallel_state


def tensor_parallel_group(layer: Any) -> Any:
    if (group := getattr(layer, "tp_group", None)) is not None:
        return group
    if getattr(layer, "is_expert", False):
        return parallel_state.get_expert_tensor_parallel_group()
    return parallel_state.get_tensor_model_parallel_group()

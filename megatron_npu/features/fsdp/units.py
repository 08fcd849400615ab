"""Cut a model into the units that FSDP all-gathers one at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only

from megatron_npu.errors import UnsupportedError
from megatron_npu.features.fsdp.placement import materialize, share_buffers
from megatron_npu.log import notice

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig


class Sharded(NamedTuple):
    """A sharded model: its outermost unit, its mesh and the parameters that stay whole."""

    root: nn.Module
    mesh: DeviceMesh
    whole: list[Any]  # the parameters that are not sharded


def default_units(model: nn.Module, further: Iterable[type] = ()) -> list[nn.Module]:
    """Return the layers, the embedding, and the modules of any class that the model lists."""
    kinds = [TransformerLayer, LanguageModelEmbedding, *further]
    for module in model.modules():
        kinds += getattr(module, "_fsdp_modules", ())
    return [module for module in model.modules() if isinstance(module, tuple(kinds))]


def lacks_main_copy(param: Tensor) -> bool:
    """Whether a parameter is trained in 16 bits, where small updates are rounded away."""
    return param.requires_grad and param.dtype != torch.float32


def whole_parameters(
    model: nn.Module, config: TransformerConfig, ignored: Iterable[nn.Module]
) -> list[Tensor]:
    """Return the parameters of the ignored modules, and those that a 16-bit model keeps in fp32."""
    named = {param for module in ignored for param in module.parameters()}
    if trained := [n for n, p in model.named_parameters() if p in named and lacks_main_copy(p)]:
        raise UnsupportedError(
            f"{trained[0]} is left whole in 16 bits, where small updates would be lost. Freeze it, "
            "shard it, or build the model in fp32 and give FSDP a param_dtype."
        )
    is_half = config.bf16 or config.fp16
    return [p for p in model.parameters() if p in named or (is_half and p.dtype == torch.float32)]


def ready_to_shard(
    model: nn.Module, units: Iterable[nn.Module], whole: list[Tensor], group: ProcessGroup
) -> Iterator[nn.Module]:
    """Yield the units, children first and the model last, each with its fp32 weights on the device.

    The caller shards each before it takes the next, so only one is ever whole there.
    """
    materialize(whole, group)
    share_buffers(model, group)
    chosen = set(units) - _holders_of_tied_weights(model)
    done = set(whole)
    # Listed first: sharding a module replaces its parameters.
    owned = {module: list(module.parameters()) for module in _children_first(model)}
    for module in list(owned):
        params = [param for param in owned.pop(module) if param not in done]
        if module is model or (module in chosen and params):
            materialize(params, group, torch.float32)
            done.update(params)
            yield module
            for param in set(params) - set(module.parameters()):  # replaced by their shards
                param.data = param.new_empty(0)


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _holders_of_tied_weights(model: nn.Module) -> set[nn.Module]:
    """Return the modules that cannot be units, because the output layer reads their weight too."""
    tying: list[Any] = [
        m for m in model.modules() if getattr(m, "share_embeddings_and_output_weights", False)
    ]
    return {part for m in tying if hasattr(m, "embedding") for part in m.embedding.modules()}


def announce_precision(dtype: torch.dtype | None, config: TransformerConfig) -> None:
    """Tell the user if FSDP makes the model compute in another dtype than its config's."""
    if dtype not in (None, config.params_dtype):
        scaling = ", with no loss scaling" if dtype == torch.float16 else ""
        notice(f"FSDP's param_dtype makes this model compute in {dtype}{scaling}.")


def cast_inputs(unit: nn.Module, dtype: torch.dtype) -> None:
    """Cast a unit's inputs as FSDP would, except for RoPE's angles, which 16 bits would spoil."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def hook(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        others = {name: value for name, value in kwargs.items() if not name.startswith("rotary_")}
        return tree_map_only(Tensor, cast, args), kwargs | tree_map_only(Tensor, cast, others)

    unit.register_forward_pre_hook(hook, with_kwargs=True)

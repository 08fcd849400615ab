"""Freeze a GPT, and give each layer that `lora_target_modules` names an adapter."""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from megatron_npu import compat
from megatron_npu.errors import OptionError
from megatron_npu.features.lora.layers import NAMES, Linear, add_adapter, is_adaptable
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule, TransformerConfig


_LEGACY_NAMES = {
    "query_key_value": "linear_qkv",
    "dense": "linear_proj",
    "dense_h_to_4h": "linear_fc1",
    "dense_4h_to_h": "linear_fc2",
}
_EXPERT = re.compile(r"local_experts\.(\d+)\.")
_names_by_virtual_stage: dict[int, set[str]] = {}


def is_adapter(key: str) -> bool:
    """Whether a key of a state dict names an adapter's matrix."""
    return key.endswith(NAMES)


def add_adapters(model: MegatronModule, embedding: nn.Module | None) -> None:
    """If the config has LoRA targets, freeze a model, core's or legacy's, and add the adapters.

    `embedding` is the model's input embedding, or None on a pipeline stage that has none.
    """
    config = model.config
    if not (targets := config.lora_target_modules):
        return
    model.requires_grad_(False)
    names = set()
    for number, name, layer in _linear_layers(model):
        plain = _EXPERT.sub("", name)
        names.add(plain)
        if any(_matches(target, plain) for target in targets):
            is_gated = config.gated_linear_unit and name.endswith("linear_fc1")
            add_adapter(layer, _seeds(number, name, layer), is_gated)
    _refuse_idle_targets(model, names)
    if embedding is not None:
        embedding.register_forward_hook(functools.partial(_require_grad, config))
    model.register_load_state_dict_post_hook(_allow_adapters_alone)


def _matches(target: str, name: str) -> bool:
    return f".{name}".endswith(f".{_in_core_names(target)}")


def _in_core_names(path: str) -> str:
    return ".".join(_LEGACY_NAMES.get(part, part) for part in path.split("."))


def _linear_layers(model: MegatronModule) -> Iterator[tuple[int, str, Linear]]:
    """Yield each linear layer that can take an adapter, after its layer number and core name."""
    for block in model.modules():
        if hasattr(block, "self_attention") and hasattr(block, "mlp"):  # core's or legacy's
            for name, layer in block.named_modules():
                if is_adaptable(layer):
                    yield block.layer_number, _in_core_names(name), layer


def _seeds(number: int, name: str, layer: Linear) -> list[int]:
    """Return a seed for each expert that a layer holds, which no parallel layout changes."""
    experts = [0]
    if "experts." in name and "shared" not in name:
        count = layer.config.num_moe_experts // layer.config.expert_model_parallel_size
        sequential = _EXPERT.search(name)
        local = [int(sequential[1])] if sequential else range(count)
        experts = [parallel_state.get_expert_model_parallel_rank() * count + i for i in local]
    seed = getattr(options.parsed_arguments(), "seed", 0)
    return [zlib.crc32(f"{seed} {number} {_EXPERT.sub('', name)} {i}".encode()) for i in experts]


def _refuse_idle_targets(model: MegatronModule, names: set[str]) -> None:
    """Refuse a target that matches no layer of any pipeline stage, since it is a mistake.

    The ranks compare after their last virtual stage. Before that, the first rank may be waiting
    for the last one's copy of the embedding.
    """
    config = model.config
    if chunks := config.virtual_pipeline_model_parallel_size:
        chunk = compat.virtual_stage(getattr(model, "vp_stage", None)) or 0
        _names_by_virtual_stage[chunk] = names
        if chunk < chunks - 1:
            return
        names = set().union(*_names_by_virtual_stage.values())
        _names_by_virtual_stage.clear()
    if config.pipeline_model_parallel_size > 1:
        stages: list[Any] = [None] * config.pipeline_model_parallel_size
        dist.all_gather_object(stages, names, parallel_state.get_pipeline_model_parallel_group())
        names = set().union(*stages)
    targets = config.lora_target_modules
    if idle := [target for target in targets if not any(_matches(target, x) for x in names)]:
        raise OptionError(
            f"The LoRA target {idle[0]} matches no layer. A target is the end of one of "
            f"{', '.join(sorted(names))}."
        )


def _require_grad(
    config: TransformerConfig, embedding: nn.Module, inputs: tuple[Any, ...], output: Tensor
) -> None:
    """Make the embedding's output need a gradient, or recomputation gives the adapters none."""
    if embedding.training and config.recompute_granularity:
        output.requires_grad_()


def _allow_adapters_alone(model: MegatronModule, incompatible: Any) -> None:
    """Let a strict load lack the frozen weights, which an adapter's checkpoint does not hold."""
    incompatible.missing_keys[:] = filter(is_adapter, incompatible.missing_keys)

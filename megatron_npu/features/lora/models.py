"""Freeze a GPT as it is built, and give the layers that its config names an adapter."""

import functools
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_npu.errors import OptionError
from megatron_npu.features.lora.layers import ADAPTABLE, NAMES, add_adapter
from megatron_npu.patching import Patcher
from megatron_npu.settings import options

_LEGACY_NAMES = {
    "query_key_value": "linear_qkv",
    "dense": "linear_proj",
    "dense_h_to_4h": "linear_fc1",
    "dense_4h_to_h": "linear_fc2",
}
_EXPERT = re.compile(r"local_experts\.(\d+)\.")


def is_adapter(key: str) -> bool:
    return key.endswith(NAMES)


def model_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    add_adapters(self, getattr(self, "embedding", None) if self.pre_process else None)


def add_adapters(model: Any, embedding: Any) -> None:
    config = model.config
    if not (targets := config.lora_target_modules):
        return
    model.requires_grad_(False)
    matched, names = set(), set()
    for number, name, layer in _linear_layers(model):
        plain = _EXPERT.sub("", name)
        names.add(plain)
        if hits := {t for t in targets if f".{plain}".endswith(f".{_in_core_names(t)}")}:
            matched |= hits
            is_gated = config.gated_linear_unit and name.endswith("linear_fc1")
            add_adapter(layer, _seeds(number, name, layer), is_gated)
    _refuse_idle_targets(config, matched, names)
    if embedding is not None:
        embedding.register_forward_hook(functools.partial(_require_grad, config))
    model.register_load_state_dict_post_hook(_allow_adapters_alone)


def _in_core_names(path: str) -> str:
    return ".".join(_LEGACY_NAMES.get(part, part) for part in path.split("."))


def _linear_layers(model: Any) -> Iterator[tuple[int, str, Any]]:
    for block in model.modules():
        if hasattr(block, "self_attention") and hasattr(block, "mlp"):  # core's or legacy's
            for name, layer in block.named_modules():
                if isinstance(layer, ADAPTABLE):
                    yield block.layer_number, _in_core_names(name), layer


def _seeds(number: int, name: str, layer: Any) -> list[int]:
    experts = [0]
    if "experts." in name and "shared" not in name:
        count = layer.config.num_moe_experts // layer.config.expert_model_parallel_size
        local = [int(found[1])] if (found := _EXPERT.search(name)) else range(count)
        experts = [parallel_state.get_expert_model_parallel_rank() * count + i for i in local]
    seed = getattr(options.parsed_arguments(), "seed", 0)
    return [zlib.crc32(f"{seed} {number} {_EXPERT.sub('', name)} {i}".encode()) for i in experts]


def _refuse_idle_targets(config: Any, matched: set[str], names: set[str]) -> None:
    if config.pipeline_model_parallel_size > 1:  # another stage may hold that kind of layer
        stages: list[Any] = [None] * config.pipeline_model_parallel_size
        group = parallel_state.get_pipeline_model_parallel_group()
        dist.all_gather_object(stages, (matched, names), group)
        matched, names = (set().union(*each) for each in zip(*stages, strict=True))
    if idle := [target for target in config.lora_target_modules if target not in matched]:
        raise OptionError(
            f"The LoRA target {idle[0]} matches no layer. A target is the end of one of "
            f"{', '.join(sorted(names))}."
        )


def _require_grad(config: Any, embedding: Any, inputs: Any, output: Tensor) -> None:
    """Recomputation gives no gradient to a layer whose input needs none."""
    if embedding.training and config.recompute_granularity:
        output.requires_grad_()


def _allow_adapters_alone(model: Any, incompatible: Any) -> None:
    incompatible.missing_keys[:] = filter(is_adapter, incompatible.missing_keys)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.gpt.gpt_model.GPTModel.__init__",
        model_init,
        why="--lora-target-modules freezes a GPT and adds the adapters",
    )

"""Export a LoRA adapter: in PEFT's format, or merged into the weights of its base model."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_npu.checkpoints.huggingface.folders import write_json, write_tensors
from megatron_npu.checkpoints.huggingface.links import Link
from megatron_npu.checkpoints.huggingface.reader import holds_model
from megatron_npu.checkpoints.model import StoredModel
from megatron_npu.log import notice

_TEXT_MODEL = "model.language_model."  # within one of Transformers' multimodal models
_DENSE_MLP = re.compile(r"mlp\.(shared_experts?\.)?(gate|up|down)_proj")


class _Factors(NamedTuple):
    """LoRA adds a multiple of `b @ a` to a weight."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


def merged(stored: StoredModel, link: Link, weight: Tensor) -> Tensor:
    """Add the adapter's update, if there is one, to a weight of the base. The sum is in fp32."""
    if stored.adapter is None or (factors := _factors_of(stored, link)) is None:
        return weight
    scale = stored.adapter.lora_alpha / stored.adapter.lora_r
    return weight.float().addmm(factors.b.float(), factors.a.float(), alpha=scale).to(weight.dtype)


def write_peft_adapter(stored: StoredModel, links: list[Link], destination: Path) -> None:
    """Write the adapter's weights and its config, for `PeftModel.from_pretrained`.

    Where Megatron fuses several of Hugging Face's projections, each gets its rows of B and a copy
    of the one A.
    """
    assert stored.adapter
    by_weight: dict[str, list[_Factors]] = {}
    for link in links:
        factors = _factors_of(stored, link) or _zero_factors(stored, link)
        if factors is not None and link.ours.startswith("mtp."):
            notice("Transformers has no MTP layers, so their adapters are left out.")
        elif factors is not None:
            parts_of_b = replace(link, transposed=False).split(factors.b)
            for name, b in zip(link.theirs, parts_of_b, strict=True):
                by_weight.setdefault(name, []).append(_Factors(factors.a, b))
    stacked = [name for name in by_weight if not name.endswith(".weight")]
    is_as_published = stored.base.folder.name == "release" or holds_model(stored.base.folder)
    is_multimodal = is_as_published and stored.origin.get("is_multimodal")
    tensors = {}
    for name, of_each_expert in by_weight.items():
        module = _module_of(name, stacked)
        if is_multimodal:
            module = module.replace("model.", _TEXT_MODEL, 1)
        each_a, each_b = zip(*of_each_expert, strict=True)
        tensors[f"base_model.model.{module}.lora_A.weight"] = torch.cat(each_a)
        tensors[f"base_model.model.{module}.lora_B.weight"] = torch.stack(each_b, 2).flatten(1)
    targets = _endings(name.removesuffix(".weight") for name in by_weight if name not in stacked)
    write_tensors(destination / "adapter_model.safetensors", tensors)

    if not is_as_published:
        notice(f"the adapter's base was trained here. Convert it too: {stored.base.folder}")
    if stored.arguments.get("num_experts") and any(map(_DENSE_MLP.fullmatch, targets)):
        notice(
            "load this adapter with PEFT 0.22 or later, which needs Python 3.11, or else --merge "
            "it. Earlier releases can leave out the dense MLPs and shared experts of an MoE model."
        )
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": stored.origin.get("name") if is_as_published else None,
        "r": stored.adapter.lora_r,
        "lora_alpha": stored.adapter.lora_alpha,
        "lora_dropout": 0.0,
        "target_modules": targets,
        "fan_in_fan_out": any(link.transposed and not link.stacks_experts for link in links),
        "inference_mode": True,
    }
    if is_multimodal:  # whose vision tower has layers of the same names
        config["target_modules"] = rf"{re.escape(_TEXT_MODEL)}.*\.({'|'.join(targets)})"
    if stacked:
        config["target_parameters"] = _endings(stacked)
    write_json(destination / "adapter_config.json", config)


def _endings(names: Iterable[str]) -> list[str]:
    """Return what follows the number of the layer, or of the expert, in each name."""
    return sorted({re.split(r"\.\d+\.", name)[-1] for name in names})


def _module_of(weight: str, stacked: list[str]) -> str:
    """Return the name of PEFT's layer for a weight.

    PEFT wraps the module of stacked experts once for each such weight, the first innermost.
    """
    module = weight.rpartition(".")[0]
    siblings = [name for name in stacked if name.rpartition(".")[0] == module]
    depth = len(siblings) - 1 - siblings.index(weight) if weight in siblings else 0
    return module + ".base_layer" * depth


def _factors_of(stored: StoredModel, link: Link) -> _Factors | None:
    module, _, kind = link.ours.rpartition(".")
    if kind != "weight" or f"{module}.lora_A" not in stored.own.shapes:
        return None
    a = stored.own.read(f"{module}.lora_A", link.index)
    b = stored.own.read(f"{module}.lora_B", link.index)
    return _Factors(a, b.flatten(0, -2))


def _zero_factors(stored: StoredModel, link: Link) -> _Factors | None:
    """Make an adapter that adds nothing, for an expert's `linear_fc2` if only its fc1 has one.

    PEFT drops the adapters of the experts' first linear layer unless the second has some too.
    """
    if not link.ours.endswith(".experts.linear_fc2.weight"):
        return None
    a_of_fc1 = link.ours.replace("linear_fc2.weight", "linear_fc1.lora_A")
    if a_of_fc1 not in stored.own.shapes:
        return None
    rank, dtype = stored.own.shapes[a_of_fc1][-2], stored.own.dtype(a_of_fc1)
    outputs, inputs = link.shape
    return _Factors(torch.zeros(rank, inputs, dtype=dtype), torch.zeros(outputs, rank, dtype=dtype))

"""From a torch_dist checkpoint to a Hugging Face model, or to an adapter in PEFT's format."""

import argparse
import math
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from megatron_npu.checkpoints.formats.torch_dist import MLP_NORM_KEYS
from megatron_npu.checkpoints.huggingface.configs import config_of, family_of
from megatron_npu.checkpoints.huggingface.folders import write_json, write_shards, write_tensors
from megatron_npu.checkpoints.huggingface.inventory import check_inventory
from megatron_npu.checkpoints.huggingface.links import OUTPUT, Link, links
from megatron_npu.checkpoints.model import EMBEDDING, StoredModel
from megatron_npu.data.tokenizer import load_tokenizer
from megatron_npu.log import notice
from megatron_npu.settings.architecture import computed_by

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def export_model(path: Path, destination: Path, args: argparse.Namespace) -> None:
    stored = StoredModel(path)
    dropouts = {
        name: stored.own.args.get(name, 0.0) for name in ("attention_dropout", "hidden_dropout")
    }
    config = config_of(stored.arguments | dropouts, stored.origin.get("config"))
    table = _checked(stored, list(links(family_of(config).names, computed_by(stored.arguments))))
    if flags := args if args.tokenizer_name_or_path else stored.tokenizer_flags:
        flags.trust_remote_code = args.trust_remote_code
        (tokenizer := load_tokenizer(flags)).save_pretrained(destination)
        if not stored.origin:
            config |= {name: getattr(tokenizer, name) for name in _SPECIAL_TOKENS}
    else:
        notice(f"{path} names no Hugging Face tokenizer. --tokenizer-name-or-path would add one.")
    if stored.adapter and not args.merge:
        _write_adapter(stored, table, destination)
        return
    dtype = str(stored.dtype).removeprefix("torch.")
    dtypes = dict.fromkeys({"dtype", "torch_dtype"} & config.keys() or ["torch_dtype"], dtype)
    write_json(destination / "config.json", config | dtypes)
    if generation := stored.origin.get("generation"):
        write_json(destination / "generation_config.json", generation)
    total = sum(math.prod(link.shape) * stored.base.dtype(link.ours).itemsize for link in table)
    write_shards(destination, _tensors(stored, table), total)


def _checked(stored: StoredModel, table: list[Link]) -> list[Link]:
    """The table under the keys that this checkpoint uses."""
    found = dict(stored.base.shapes)
    table = [_as_saved(link, found) for link in table]
    expected = {link.ours: (*link.counts, *link.shape) for link in table}
    for key in {EMBEDDING, OUTPUT} & found.keys() & expected.keys():  # which Megatron pads
        found[key] = (min(found[key][0], expected[key][0]), *found[key][1:])
    check_inventory(stored.base.folder, found, expected)
    return table


def _as_saved(link: Link, keys: dict[str, tuple[int, ...]]) -> Link:
    spellings = [link.ours, link.ours.replace(*MLP_NORM_KEYS)]
    return link._replace(ours=next(filter(keys.get, spellings), link.ours))


def _adapter_of(stored: StoredModel, link: Link) -> tuple[Tensor, Tensor] | None:
    """A [rank, inputs] and B [outputs, rank]."""
    module, _, kind = link.ours.rpartition(".")
    if kind != "weight" or f"{module}.lora_A" not in stored.own.shapes:
        return None
    down, up = (stored.own.read(f"{module}.lora_{x}", link.place) for x in "AB")
    return down, up.flatten(0, -2)


def _tensors(stored: StoredModel, table: list[Link]) -> Iterator[tuple[str, Tensor]]:
    for link in tqdm(table, unit="tensor", disable=None):
        tensor = stored.base.read(link.ours, link.place)[: link.shape[0]]
        if stored.adapter and (pair := _adapter_of(stored, link)):
            down, up = (x.float() for x in pair)
            scale = stored.adapter.lora_alpha / stored.adapter.lora_r
            tensor = tensor.float().addmm(up, down, alpha=scale).to(tensor.dtype)
        yield from zip(link.theirs, link.split(tensor), strict=True)


def _idle_adapter(stored: StoredModel, link: Link) -> tuple[Tensor, Tensor] | None:
    """PEFT drops the adapters of the experts' first layer unless their second has some too."""
    first = link.ours.replace("experts.linear_fc2.weight", "experts.linear_fc1.lora_A")
    if first == link.ours or first not in stored.own.shapes:
        return None
    rank, dtype = stored.own.shapes[first][-2], stored.own.dtype(first)
    return torch.zeros(rank, link.shape[1], dtype=dtype), torch.zeros(
        link.shape[0], rank, dtype=dtype
    )


def _write_adapter(stored: StoredModel, table: list[Link], destination: Path) -> None:
    """Where one of Megatron's layers is several of theirs, each gets a copy of its A."""
    assert stored.adapter
    tensors, targets = {}, set()
    for link in table:
        if pair := _adapter_of(stored, link) or _idle_adapter(stored, link):
            ups = link._replace(transposed=False).split(pair[1])
            for name, up in zip(link.theirs, ups, strict=True):
                module = name.removesuffix(".weight")
                targets.add(re.split(r"\.\d+\.", module)[-1])
                tensors[f"base_model.model.{module}.lora_A.weight"] = pair[0].clone()
                tensors[f"base_model.model.{module}.lora_B.weight"] = up.clone()
    write_tensors(destination / "adapter_model.safetensors", tensors)
    is_as_published = stored.base.folder.name == "release"
    if not is_as_published:
        notice(f"the adapter's base was trained here. Convert it too: {stored.base.folder}")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": stored.origin.get("name") if is_as_published else None,
        "r": stored.adapter.lora_r,
        "lora_alpha": stored.adapter.lora_alpha,
        "lora_dropout": 0.0,
        "target_modules": sorted(targets),
        "fan_in_fan_out": any(link.transposed for link in table),
        "inference_mode": True,
    }
    write_json(destination / "adapter_config.json", config)

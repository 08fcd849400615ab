"""Write a GPT's whole tensors, named as its modules name them, as a torch_dist checkpoint."""

import collections
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_npu.checkpoints.formats import torch_dcp
from megatron_npu.checkpoints.formats.adapter import Adapter
from megatron_npu.checkpoints.formats.detection import format_of
from megatron_npu.checkpoints.formats.stored import MLP_NORM_KEYS, Index
from megatron_npu.checkpoints.formats.torch_dist import Reader, Writer
from megatron_npu.checkpoints.formats.torch_file import Files
from megatron_npu.checkpoints.joining import Lazy, join, joined, joined_adapter, obstacle_in
from megatron_npu.checkpoints.layer_keys import place_of_layer
from megatron_npu.errors import CheckpointError
from megatron_npu.settings.architecture import has_gates

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")
# An expert's weights, as sequential experts and as grouped experts name them.
_EXPERTS = (
    re.compile(r"mlp\.experts\.local_experts\.(?P<index>\d+)\.(?P<name>.*)"),
    re.compile(r"mlp\.experts\.(?P<name>linear_fc\d\.(weight|bias))(?P<index>\d+)"),
)
# MTP layers, modules that a GPT lacks, and the fused weights of the older grouped experts.
_NOT_CONVERTED = re.compile(r"^mtp\.|^(?!decoder|embedding|output_layer)|\.experts\.weight[12]$")
# These arguments describe the run that saved the weights, or its files, so they are reset.
_RESET_ARGUMENTS = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "num_layer_list": None,
    "num_layers_per_virtual_pipeline_stage": None,
    "use_fsdp1": None,
    "use_legacy_models": False,
    "use_torch_fsdp2": False,
    "sequence_parallel": False,
    "consumed_train_samples": 0,
    "consumed_valid_samples": 0,
    "ckpt_format": "torch_dist",
}


def repack(tensors: Mapping[str, Lazy], args: Mapping[str, Any], destination: Path) -> None:
    """Write the tensors one at a time, with those of the arguments that are plain data."""
    for name in tensors:
        if _NOT_CONVERTED.search(name):
            raise CheckpointError(
                f"{name} is no weight of a plain GPT, which is all that converts."
            )
    writer = Writer(destination)
    for name, read in tensors.items():
        key, index, counts = _place(name, args)
        writer.write(key, read(), index, counts)
    plain = {name: value for name, value in args.items() if _is_plain(value)}
    writer.finish(plain | _RESET_ARGUMENTS)


def repack_torch_dcp(source: Reader, destination: Path) -> None:
    """Convert the weights of the torch_dcp checkpoint that an FSDP run saved."""
    shards: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for key in source.shapes:
        if found := torch_dcp.WEIGHT.fullmatch(key):
            shards[found["name"]][int(found["rank"] or 0)] = key

    def whole(name: str) -> torch.Tensor:
        parts = [source.read(key) for _, key in sorted(shards[name].items())]
        return parts[0] if len(parts) == 1 else join(name, parts, has_gates(source.args))

    if obstacle := obstacle_in(source.args):
        raise CheckpointError(f"{source.folder} has {obstacle}, which does not convert.")
    repack({name: functools.partial(whole, name) for name in shards}, source.args, destination)


def repack_adapter(folder: Path, destination: Path) -> None:
    """Convert an adapter's iteration in the torch format, and leave it an adapter."""
    files = Files(folder)
    repack(joined_adapter(files), files.args, destination)


def repack_files(folder: Path, adapter: Adapter | None, destination: Path) -> None:
    """Convert an iteration in the torch format. An adapter is merged into its base."""
    if adapter is None:
        tensors, args = joined(Files(folder))
    else:
        if format_of(Path(adapter.base)) != "torch":
            raise CheckpointError(
                f"The adapter's base, {adapter.base}, is not in the torch format."
            )
        base = Files(Path(adapter.base))
        adapter.check_base(base)
        tensors, args = joined(base, (adapter, Files(folder)))
    repack(tensors, args, destination)


def _place(name: str, args: Mapping[str, Any]) -> tuple[str, Index, Index]:
    """Return a parameter's key, its index among those that share the key, and their counts."""
    if not (found := _LAYER.fullmatch(name)):
        return name, (), ()
    place = place_of_layer(args, int(found[1]))
    prefix, index, counts = place.prefix, place.index, place.counts
    rest = found[2]
    # A checkpoint names a norm as if it were fused into the linear layer that follows it.
    if not args.get("multi_latent_attention"):
        rest = re.sub(r"^input_layernorm\.", "self_attention.linear_qkv.layer_norm_", rest)
    if rest.startswith(MLP_NORM_KEYS[0]):
        rest = rest.replace(*MLP_NORM_KEYS)
    for pattern in _EXPERTS:
        if expert := pattern.fullmatch(rest):
            key = f"{prefix}mlp.experts.experts.{expert['name']}"
            return key, (*index, int(expert["index"])), (*counts, args["num_experts"])
    return prefix + rest, index, counts


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | torch.dtype)

"""Write a GPT's whole tensors, named as its modules name them, as a torch_dist checkpoint."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.checkpoints.formats.adapter import Adapter
from megatron_npu.checkpoints.formats.torch_dist import Index, Reader, Writer
from megatron_npu.checkpoints.formats.torch_file import Files, holds_files
from megatron_npu.checkpoints.joining import joined
from megatron_npu.errors import CheckpointError

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")
_EXPERTS = (
    re.compile(r"mlp\.experts\.local_experts\.(?P<index>\d+)\.(?P<name>.*)"),
    re.compile(r"mlp\.experts\.(?P<name>linear_fc\d\.(weight|bias))(?P<index>\d+)"),
)
_OUT_OF_REACH = re.compile(r"^mtp\.|^(?!decoder|embedding|output_layer)|\.experts\.weight[12]$")
# These describe the run that saved the weights, or its files.
_OF_THE_RUN = {
    **dict.fromkeys(("tensor_model_parallel_size", "pipeline_model_parallel_size"), 1),
    **dict.fromkeys(("expert_model_parallel_size", "expert_tensor_parallel_size"), 1),
    **dict.fromkeys(("virtual_pipeline_model_parallel_size", "num_layer_list")),
    **dict.fromkeys(("num_layers_per_virtual_pipeline_stage", "use_fsdp1")),
    **dict.fromkeys(("use_legacy_models", "use_torch_fsdp2", "sequence_parallel"), False),
    **dict.fromkeys(("consumed_train_samples", "consumed_valid_samples"), 0),
    "ckpt_format": "torch_dist",
}


def repack(
    tensors: Mapping[str, Callable[[], Tensor]], args: Mapping[str, Any], destination: Path
) -> None:
    if strange := next(filter(_OUT_OF_REACH.search, tensors), None):
        raise CheckpointError(f"{strange} is no weight of a plain GPT, which is all that converts.")
    writer = Writer(destination)
    for name, read in tensors.items():
        key, index, counts = _place(name, args)
        writer.write(key, read(), index, counts)
    writer.finish({name: value for name, value in args.items() if _is_plain(value)} | _OF_THE_RUN)


def repack_torch_dcp(source: Reader, destination: Path) -> None:
    tensors = {
        key.removeprefix("model."): functools.partial(source.read, key)
        for key in source.shapes
        if key.startswith("model.")
    }
    repack(tensors, source.args, destination)


def repack_files(folder: Path, adapter: Adapter | None, destination: Path) -> None:
    if adapter is None:
        repack(*joined(Files(folder)), destination)
        return
    if not holds_files(Path(adapter.base)):
        raise CheckpointError(f"The adapter's base, {adapter.base}, is not in the torch format.")
    adapter.check_base(base := Files(Path(adapter.base)))
    repack(*joined(base, (adapter, Files(folder))), destination)


def _place(name: str, args: Mapping[str, Any]) -> tuple[str, Index, Index]:
    """The key, and this tensor's place among those that share it."""
    if not (found := _LAYER.fullmatch(name)):
        return name, (), ()
    layer, rest = int(found[1]), found[2]
    prefix, index, counts = "decoder.layers.", [layer], [args["num_layers"]]
    if args.get("num_experts") and args.get("moe_layer_freq", 1) != 1:  # the layers differ
        prefix, index, counts = f"{prefix}{layer}.", [], []
    if not args.get("multi_latent_attention"):
        rest = re.sub(r"^input_layernorm\.", "self_attention.linear_qkv.layer_norm_", rest)
    rest = re.sub(r"^pre_mlp_layernorm\.", "mlp.linear_fc1.layer_norm_", rest)
    for pattern in _EXPERTS:
        if expert := pattern.fullmatch(rest):
            key = f"{prefix}mlp.experts.experts.{expert['name']}"
            return key, (*index, int(expert["index"])), (*counts, args["num_experts"])
    return prefix + rest, tuple(index), tuple(counts)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | torch.dtype)

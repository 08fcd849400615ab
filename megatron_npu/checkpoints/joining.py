"""Join the ranks' files of a torch-format checkpoint, legacy or core, into whole tensors."""

import collections
import functools
import itertools
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_npu.checkpoints.formats import legacy
from megatron_npu.checkpoints.formats.adapter import Adapter
from megatron_npu.checkpoints.formats.torch_file import Files
from megatron_npu.errors import CheckpointError
from megatron_npu.settings import variants
from megatron_npu.settings.architecture import has_gates

# The tensors that tensor parallelism splits. Every rank has a copy of the others.
_BY_ROWS = re.compile(
    r"(linear_qkv|linear_fc1)\.(weight|bias)\d*$|(word_embeddings|output_layer)\.weight$"
    r"|softmax_offset$"
)
_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2)\.weight\d*$")
# These match the number of the layer, and of the expert, in a tensor's name.
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_EXPERT = re.compile(
    r"(?<=\.local_experts\.)\d+"
    r"|(?<=\.experts\.linear_fc\d\.weight)\d+"
    r"|(?<=\.experts\.linear_fc\d\.bias)\d+"
)
_STACKED_ADAPTER = re.compile(r"\.experts\.linear_fc\d\.lora_[AB]$")

# Makes a tensor when it is called, so that only one at a time is in memory.
Lazy = Callable[[], Tensor]


def joined(
    files: Files, adapter: tuple[Adapter, Files] | None = None
) -> tuple[dict[str, Lazy], dict[str, Any]]:
    """Return the whole tensors under a core model's names, and that model's arguments.

    `adapter` is a LoRA adapter with its own files, whose updates are added to the weights.
    """
    args = legacy.core_arguments(files.args) if legacy.is_legacy(files.args) else dict(files.args)
    _refuse_what_cannot_be_joined(files, args)
    shards = _shards(files)
    if not args.get("untie_embeddings_and_output_weights"):
        shards.pop("output_layer.weight", None)
    is_gated = has_gates(args)
    tensors: dict[str, Lazy] = {}
    for name, parts in shards.items():
        tensors[name] = functools.partial(join, name, parts, is_gated)
        # From Megatron 0.15 a core router has a bias wherever the linear layers have one.
        if name.endswith("router.weight") and args.get("add_bias_linear"):
            zeros = functools.partial(parts[0].new_zeros, len(parts[0]))
            tensors.setdefault(name.replace("router.weight", "router.bias"), zeros)
    if adapter:
        settings, adapter_files = adapter
        scale = settings.lora_alpha / settings.lora_r
        tensors |= _merged_weights(shards, _shards(adapter_files), scale, is_gated)
    return tensors, args


def joined_adapter(files: Files) -> dict[str, Lazy]:
    """Return an adapter's whole matrices, with each expert's under a sequential expert's name."""
    _refuse_what_cannot_be_joined(files, files.args)
    return {
        name: functools.partial(_join_factor, name, parts) for name, parts in _shards(files).items()
    }


def _join_factor(name: str, parts: list[Tensor]) -> Tensor:
    """A column-parallel layer splits B, a row-parallel one splits A, and the other is a copy."""
    is_row_parallel = name.rpartition(".")[0].endswith(("linear_proj", "linear_fc2"))
    if name.endswith("lora_A"):
        return torch.cat(parts, dim=-1) if is_row_parallel else parts[0].clone()
    return parts[0].clone() if is_row_parallel else torch.cat(parts, dim=-2)


def _one_per_expert(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Take apart the adapters of grouped experts, which are stacked."""
    for name, tensor in tensors.items():
        if _STACKED_ADAPTER.search(name):
            for index, matrix in enumerate(tensor):
                yield name.replace(".experts.", f".experts.local_experts.{index}."), matrix
        else:
            yield name, tensor


def obstacle_in(args: Mapping[str, Any]) -> str | None:
    """Name what keeps a run's torch or torch_dcp checkpoints from being joined, if anything."""
    ranks = args.get("tensor_model_parallel_size", 1)
    if args.get("multi_latent_attention") and ranks > 1:
        return "MLA under tensor parallelism"
    own_size = args.get("num_experts") and args.get("expert_tensor_parallel_size")
    if own_size and own_size != ranks and args.get("ckpt_format") != "torch_dcp":
        return "experts with a tensor size of their own"
    if args.get("lora_target_modules"):  # such files hold only the adapters
        return None
    if variants.of(Namespace(**args)) == variants.LINEAR:
        return "gated delta nets"
    return "MTP layers" if args.get("mtp_num_layers") else None


def _refuse_what_cannot_be_joined(files: Files, args: dict[str, Any]) -> None:
    obstacle = obstacle_in(args)
    if files.version < 2:
        obstacle = "the attention layout of a Megatron from before 2021"
    if obstacle:
        raise CheckpointError(
            f"{files.folder} has {obstacle}. Load it in Megatron, and save it anew as torch_dist."
        )


def _shards(files: Files) -> dict[str, list[Tensor]]:
    """Return each tensor's parts, in the order of the tensor-parallel ranks.

    A file numbers its layers and its experts from 0. The names returned number them across ranks.
    """
    shards = collections.defaultdict(list)
    tensor_ranks, stages, expert_ranks = files.layout
    experts_per_rank = (files.args.get("num_experts") or 0) // expert_ranks
    first_layer = 0
    for chunk, stage in itertools.product(files.chunks, range(stages)):
        layers = set()
        for expert_rank, tensor_rank in itertools.product(range(expert_ranks), range(tensor_ranks)):
            state = files.state(tensor_rank, stage, expert_rank)[chunk]
            for name, tensor in _one_per_expert(legacy.tensors_in(state)):
                layers.update(_LAYER.findall(name))
                if expert_rank > 0 and not _EXPERT.search(name):
                    continue  # a copy of what the first expert-parallel rank has
                name = _shifted(_EXPERT, name, expert_rank * experts_per_rank)
                shards[_shifted(_LAYER, name, first_layer)].append(tensor)
        first_layer += len(layers)
    return shards


def _shifted(number: re.Pattern[str], name: str, by: int) -> str:
    return number.sub(lambda found: str(int(found[0]) + by), name)


def join(name: str, parts: list[Tensor], is_gated: bool) -> Tensor:
    """Make one weight of its parts, which are in the order of the tensor-parallel ranks."""
    if _BY_COLUMNS.search(name):
        return torch.cat(parts, dim=1)
    if not _BY_ROWS.search(name):
        return parts[0].clone()
    if is_gated and "linear_fc1" in name:  # each rank has its gate, and then its up-projection
        gates, ups = zip(*(part.chunk(2) for part in parts), strict=True)
        return torch.cat([*gates, *ups])
    return torch.cat(parts)


def _merged_weights(
    base: dict[str, list[Tensor]], lora: dict[str, list[Tensor]], scale: float, is_gated: bool
) -> dict[str, Lazy]:
    """Return the weights that an adapter changes. It must have been saved in its base's layout."""
    tensors: dict[str, Lazy] = {}
    for name, parts_of_a in lora.items():
        if not name.endswith("lora_A"):
            continue
        weight = name.replace("lora_A", "weight")
        if weight not in base:  # grouped experts number their weights
            weight = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", weight)
        if len(base.get(weight, ())) != len(parts_of_a):
            raise CheckpointError(f"{name} does not fit its base's layout, so it cannot be merged.")
        parts_of_b = lora[name.replace("lora_A", "lora_B")]
        parts = list(zip(base[weight], parts_of_a, parts_of_b, strict=True))
        tensors[weight] = functools.partial(_merge, weight, parts, scale, is_gated)
    return tensors


def _merge(
    name: str, parts: list[tuple[Tensor, Tensor, Tensor]], scale: float, is_gated: bool
) -> Tensor:
    merged = [(w + scale * b.flatten(0, -2).float() @ a.float()).to(w.dtype) for w, a, b in parts]
    return join(name, merged, is_gated)

"""Join the ranks' files of a torch-format checkpoint, legacy or core, into whole tensors."""

import collections
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_npu.checkpoints.formats import legacy
from megatron_npu.checkpoints.formats.adapter import Adapter
from megatron_npu.checkpoints.formats.torch_file import Files
from megatron_npu.errors import CheckpointError

_BY_ROWS = re.compile(
    r"(linear_qkv|linear_fc1)\.(weight|bias)\d*$|(word_embeddings|output_layer)\.weight$"
)
_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2)\.weight\d*$")
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_EXPERT = re.compile(
    r"(?<=\.local_experts\.)\d+|(?<=\.experts\.linear_fc\d\.weight)\d+|(?<=\.experts\.linear_fc\d\.bias)\d+"
)
Lazy = Callable[[], Tensor]


def joined(
    files: Files, adapter: tuple[Adapter, Files] | None = None
) -> tuple[dict[str, Lazy], dict[str, Any]]:
    """The tensors under a core model's names, and that model's arguments."""
    args = legacy.core_arguments(files.args) if legacy.is_legacy(files.args) else dict(files.args)
    _refuse_what_cannot_be_joined(files, args)
    shards = _shards(files)
    updates = _shards(adapter[1]) if adapter else {}
    if not args.get("untie_embeddings_and_output_weights"):
        shards.pop("output_layer.weight", None)
    is_gated = any(args.get(name) for name in ("swiglu", "geglu", "quick_geglu"))
    tensors: dict[str, Lazy] = {}
    for name, parts in shards.items():
        tensors[name] = functools.partial(_join, name, parts, is_gated and "linear_fc1" in name)
        if name.endswith("router.weight") and args.get(
            "add_bias_linear"
        ):  # as core's has from 0.15
            zeros = functools.partial(parts[0].new_zeros, len(parts[0]))
            tensors.setdefault(name.replace("router.weight", "router.bias"), zeros)
    for name in filter(lambda name: name.endswith("lora_A"), updates):
        weight = name.replace("lora_A", "weight")
        if adapter is None or len(shards.get(weight, ())) != len(updates[name]):
            raise CheckpointError(f"{name} does not fit its base's layout, so it cannot be merged.")
        scale = adapter[0].lora_alpha / adapter[0].lora_r
        pairs = zip(shards[weight], updates[name], updates[name[:-1] + "B"], strict=True)
        tensors[weight] = functools.partial(_merge, weight, list(pairs), scale, is_gated)
    return tensors, args


def _refuse_what_cannot_be_joined(files: Files, args: dict[str, Any]) -> None:
    ranks = args.get("tensor_model_parallel_size", 1)
    found = {
        "the attention layout of a Megatron from before 2021": files.version < 2,
        "MLA under tensor parallelism": args.get("multi_latent_attention") and ranks > 1,
        "experts with a tensor size of their own": args.get("num_experts")
        and args.get("expert_tensor_parallel_size") not in (None, ranks),
    }
    for what in filter(found.get, found):
        raise CheckpointError(f"{files.folder} has {what}. Load it in Megatron, and save it anew.")


def _shards(files: Files) -> dict[str, list[Tensor]]:
    """Each tensor's parts, by tensor rank. Files number layers and experts within their rank."""
    shards, first_layer = collections.defaultdict(list), 0
    tensor_ranks, stages, expert_ranks = files.layout
    experts = (files.args.get("num_experts") or 0) // expert_ranks
    for chunk in files.chunks:
        for stage in range(stages):
            layers = set()
            for expert_rank, rank in itertools.product(range(expert_ranks), range(tensor_ranks)):
                state = files.state(rank, stage, expert_rank)[chunk]
                for name, tensor in legacy.tensors_in(state).items():
                    layers |= {*_LAYER.findall(name)}
                    if not expert_rank or _EXPERT.search(name):
                        name = _shifted(
                            _LAYER, _shifted(_EXPERT, name, expert_rank * experts), first_layer
                        )
                        shards[name].append(tensor)
            first_layer += len(layers)
    return shards


def _shifted(number: re.Pattern[str], name: str, by: int) -> str:
    return number.sub(lambda found: str(int(found[0]) + by), name)


def _join(name: str, parts: list[Tensor], is_gated: bool) -> Tensor:
    if _BY_ROWS.search(name):  # each rank has its gate, and then its up-projection
        halves = [part.chunk(2 if is_gated else 1) for part in parts]
        return torch.cat([piece for half in zip(*halves, strict=True) for piece in half])
    return torch.cat(parts, 1) if _BY_COLUMNS.search(name) else parts[0].clone()


def _merge(name: str, parts: list[tuple[Tensor, ...]], scale: float, is_gated: bool) -> Tensor:
    merged = [(w + scale * b.flatten(0, -2).float() @ a.float()).to(w.dtype) for w, a, b in parts]
    return _join(name, merged, is_gated and "linear_fc1" in name)

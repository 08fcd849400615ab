"""The answers to Megatron's questions about Transformer Engine (TE).

Megatron's layer specs are told that TE is installed, and get our layers. All its other code goes on
believing that TE is missing, and takes the paths that it has for that. The mirror of each module
that asks takes its answer from here.
"""

import importlib
from types import SimpleNamespace
from typing import Any

from packaging.version import Version
from torch import Tensor

from megatron_npu import compat
from megatron_npu.core.extensions.transformer_engine import grouped_linear, layers
from megatron_npu.layers.packed_seq_params import read_packing
from megatron_npu.ops.packing import held_rows
from megatron_npu.ops.rotary import rotary
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases

# The first release with interleaved fused RoPE, the newest feature of TE's that we supply.
TE_VERSION = Version("2.3.0")

LAYERS = {
    layer.__name__: layer
    for layer in (
        grouped_linear.TEColumnParallelGroupedLinear,
        grouped_linear.TEGroupedLinear,
        grouped_linear.TERowParallelGroupedLinear,
        layers.TEColumnParallelLinear,
        layers.TEDotProductAttention,
        layers.TELayerNormColumnParallelLinear,
        layers.TELinear,
        layers.TENorm,
        layers.TERowParallelLinear,
    )
}

# Megatron checks TEFusedMLP for None, and then builds plain MLPs.
_EXPORTS: dict[str, Any] = {**LAYERS, "TEFusedMLP": None}
IS_INSTALLED = {"HAVE_TE": True}
_MODULE = "megatron.core.extensions.transformer_engine"


class QuantizedTensor:
    """Stands in for TE's class of fp8 tensors, of which no tensor here is an instance."""


def get_te_version() -> Version:
    """Return the version of TE that we report to Megatron."""
    return TE_VERSION


def fused_apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False, interleaved: bool = False
) -> Tensor:
    """Apply RoPE with our operator, under the signature of Megatron's binding to TE."""
    return rotary(t, freqs, interleaved=interleaved)


def thd_get_partitioned_indices(cu_seqlens: Tensor, tokens: int, ranks: int, rank: int) -> Tensor:
    """Return the rows of a packed batch that one context-parallel rank holds."""
    packing = read_packing(cu_seqlens, None, tokens, ranks)
    return held_rows(packing, ranks, rank).index(cu_seqlens.device).clone()


# What Megatron calls of TE's compiled module.
TEX = SimpleNamespace(thd_get_partitioned_indices=thd_get_partitioned_indices)


def set_save_original_input(module: Any) -> None:
    """TE's layers may save a quantized copy of their input. Ours always save the original."""


def names_for_specs() -> dict[str, Any]:
    """Return the names that a module of layer specs would have imported if TE were installed.

    Each module uses only some of them. A renamed one is noticed in the module that defines it.
    """
    names = dict(_EXPORTS)
    if compat.HAS_TE_SPEC_PROVIDER:
        provider = importlib.import_module(f"{_MODULE}_spec_provider")
        names["TESpecProvider"] = provider.TESpecProvider
    return names


def patch(patcher: Patcher) -> None:
    """Put our layers into Megatron's module for TE."""
    # HAVE_TE stays False here: a module that reads True goes on to import TE itself.
    names = {**_EXPORTS, "fused_apply_rotary_pos_emb": fused_apply_rotary_pos_emb}
    if compat.OFFLOADS_ACTIVATIONS:  # it sets a switch in `cpu_offload`, which only TE reads
        names["cpu_offload"] = SimpleNamespace()
        names["set_save_original_input"] = set_save_original_input
    patcher.supply(
        _MODULE, names, why="Our layers under TE's names", releases=Releases(since="0.13")
    )
    patcher.add_module(
        _MODULE,
        why="This module cannot be imported without TE, so one with our layers takes its place",
        releases=compat.TE_EXTENSION_NEEDS_TE,
    )
    if compat.TE_EXTENSION_NEEDS_TE:
        for name, value in names.items():
            patcher.swap(importlib.import_module(_MODULE), name, value)

"""The one module that answers Megatron's questions about Transformer Engine (TE).

Megatron's layer specs are told that TE is there, and get our layers. All its other code goes on
believing that it is not, and takes the paths that it has for that.
"""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from packaging.version import Version
from torch import Tensor

from megatron_npu.core.extensions.transformer_engine import grouped_linear, layers
from megatron_npu.layers.packed_seq_params import read_packing
from megatron_npu.ops.packing import held_rows
from megatron_npu.ops.rotary import rotary
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases

# The first release with interleaved fused RoPE, the newest feature of TE's that we supply.
TE_VERSION = Version("2.3.0")

_LAYERS = {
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
# Megatron checks this for None, and then builds plain MLPs.
_LACKING = {"TEFusedMLP": None}

# The modules that look for TE as they are imported, and the releases in which they do.
_SPEC_MODULES = {
    "models.gpt.gpt_layer_specs": Releases(before="0.20"),
    "models.gpt.moe_module_specs": Releases(before="0.16"),
    "models.gpt.heterogeneous.heterogeneous_layer_specs": Releases(before="0.20"),
    "models.bert.bert_layer_specs": Releases(before="0.20"),
    "models.T5.t5_spec": Releases(),
    "transformer.multi_token_prediction": Releases(before="0.20"),
}


class QuantizedTensor:
    """No tensor of ours is one."""


def is_inference_column_parallel_linear(module: Any) -> bool:
    return False  # transformer_impl="inference_optimized" is refused


def get_te_version() -> Version:
    return TE_VERSION


def require(original: Callable[..., None], requirement: str, *args: Any, **kwargs: Any) -> None:
    if requirement != "transformer_engine":
        original(requirement, *args, **kwargs)


def fused_apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False, interleaved: bool = False
) -> Tensor:
    return rotary(t, freqs, interleaved=interleaved)


def thd_get_partitioned_indices(cu_seqlens: Tensor, tokens: int, ranks: int, rank: int) -> Tensor:
    packing = read_packing(cu_seqlens, None, tokens, ranks)
    return held_rows(packing, ranks, rank).index(cu_seqlens.device).clone()


def get_block_submodules(
    original: Callable[..., Any], config: Any, spec: Any, *args: Any, **kwargs: Any
) -> Any:
    """A block that repeats one TE layer ends in TE's norm, whose checkpoint has one more key."""
    block = original(config, spec, *args, **kwargs)
    attention = getattr(getattr(spec, "submodules", None), "self_attention", None)
    core_attention = getattr(getattr(attention, "submodules", None), "core_attention", None)
    if core_attention is layers.TEDotProductAttention:
        block.layer_norm = layers.TENorm
    return block


def patch_transformer_engine(patcher: Patcher) -> None:
    core, extension = "megatron.core", "megatron.core.extensions.transformer_engine"
    answers: dict[str, Any] = {**_LAYERS, **_LACKING}
    fused_rope = {"fused_apply_rotary_pos_emb": fused_apply_rotary_pos_emb}

    patcher.replace(
        f"{core}.utils.get_te_version", get_te_version, why=f"Report TE {TE_VERSION} to Megatron"
    )
    patcher.add_module(
        extension, why="This module cannot be imported without TE", releases=Releases(before="0.13")
    )
    # HAVE_TE stays False here: a module that reads True goes on to import TE itself.
    patcher.add(extension, answers | fused_rope, why="Our layers under TE's names")
    patcher.wrap(
        f"{core}.models.backends.require",
        require,
        why="TE specs may be built",
        releases=Releases(since="0.20"),
    )
    patcher.add(
        f"{extension}_spec_provider",
        _LAYERS,
        why="Imported before the patch, it takes grouped experts to be missing",
        releases=Releases(since="0.13"),
    )
    answers["HAVE_TE"] = True
    if patcher.release in Releases(since="0.13"):
        answers["TESpecProvider"] = importlib.import_module(
            f"{extension}_spec_provider"
        ).TESpecProvider
    for module, releases in _SPEC_MODULES.items():
        patcher.add(f"{core}.{module}", answers, why="TE specs build our layers", releases=releases)
    patcher.add(
        f"{core}.transformer.attention",
        {"TENorm": layers.TENorm},
        why="The default norm for queries and keys",
        releases=Releases(since="0.18"),
    )
    patcher.add(
        f"{core}.transformer.multi_latent_attention",
        {**_LAYERS, "QuantizedTensor": QuantizedTensor},
        why="MLA tells layers and tensors apart by TE's classes",
        releases=Releases(since="0.14"),
    )
    patcher.replace(
        f"{core}.tensor_parallel.inference_layers.is_inference_column_parallel_linear",
        is_inference_column_parallel_linear,
        why="Multi-token prediction asks about classes that only TE would make real",
        releases=Releases(since="0.20"),
    )
    patcher.add(
        f"{core}.transformer.moe.moe_utils",
        {"te_general_gemm": None},
        why="The router reads a name that only TE would define",
        releases=Releases(since="0.13", before="0.17"),
    )
    patcher.wrap(
        f"{core}.transformer.transformer_block._get_block_submodules",
        get_block_submodules,
        why="The final norm after TE layers has TE's checkpoint keys",
    )
    patcher.add(f"{core}.models.common.embeddings.rope_utils", fused_rope, why="Fused RoPE")
    patcher.add(
        f"{core}.utils",
        {"tex": SimpleNamespace(thd_get_partitioned_indices=thd_get_partitioned_indices)},
        why="Split a packed batch among context-parallel ranks",
        releases=Releases(since="0.16"),
    )

"""The MoE layer: Megatron's, set up for our grouped experts and with a check on loading."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from megatron_npu.core.extensions import transformer_engine
from megatron_npu.core.extensions.transformer_engine.grouped_linear import TEGroupedLinear
from megatron_npu.errors import CheckpointError
from megatron_npu.features import expert_overlap
from megatron_npu.layers.grouped_linear import mark_replicas
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings.replaced import foreign_home

if TYPE_CHECKING:
    from megatron.core.transformer.moe.moe_layer import MoELayer


# How each kind of experts names the first weight of each, and the flags that choose it.
_KINDS = {
    r"local_experts\.\d+\.linear_fc1\.weight": "sequential experts: turn --moe-grouped-gemm off",
    r"linear_fc1\.weight\d+": "grouped experts: pass --moe-grouped-gemm",
    "weight1": "local grouped experts: pass --moe-grouped-gemm --transformer-impl local",
}


def layer_init(original: Callable[..., None], self: MoELayer, *args: Any, **kwargs: Any) -> None:
    """Build the layer, tell its dispatcher the experts' order, and mark the experts' parameters."""
    original(self, *args, **kwargs)
    self.token_dispatcher.has_our_experts = functools.partial(_has_our_experts, self)
    expert_overlap.prepare(self)
    mark_replicas(self.experts, self.config)


def _has_our_experts(layer: MoELayer) -> bool:
    """A host that has wrapped the experts expects plain counts, the first expert's first."""
    linears = (getattr(layer.experts, name, None) for name in ("linear_fc1", "linear_fc2"))
    is_grouped = all(isinstance(linear, TEGroupedLinear) for linear in linears)
    parts = (layer.experts, *layer.experts.children())
    return is_grouped and not any(foreign_home(part.forward) for part in parts)


def load_from_state_dict(
    original: Callable[..., None],
    self: MoELayer,
    state_dict: dict[str, Any],
    prefix: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Load the layer's weights, and refuse those of another kind or number of experts."""
    original(self, state_dict, prefix, *args, **kwargs)
    # Megatron retries a failed load with strict=False, which would leave experts untrained.
    saved = [key.removeprefix(f"{prefix}experts.") for key in state_dict]
    ours = dict(self.experts.named_parameters())
    for name, kind in _KINDS.items():
        theirs, own = _count(name, saved), _count(name, ours)
        if theirs and theirs != own:
            if own:
                kind = f"{theirs} experts per rank, not {own}: keep the expert-parallel size"
            raise CheckpointError(
                f"These weights are for {kind}. Only torch_dist loads into other experts."
            )


def _count(pattern: str, keys: Iterable[str]) -> int:
    return sum(1 for key in keys if re.fullmatch(pattern, key))


def patch(patcher: Patcher) -> None:
    layer = "megatron.core.transformer.moe.moe_layer.MoELayer"
    patcher.wrap(
        f"{layer}.__init__", layer_init, why="Tokens arrive in the order of the experts' weights"
    )
    patcher.wrap(
        f"{layer}._load_from_state_dict",
        load_from_state_dict,
        why="A torch-format file loads only into the kind and number of experts that saved it",
    )
    patcher.supply(
        "megatron.core.transformer.moe.moe_layer",
        transformer_engine.IS_INSTALLED,
        if_used=transformer_engine.LAYERS,
        why="The projections of --moe-latent-size are our layers",
        releases=Releases(since="0.16"),
    )

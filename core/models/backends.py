"""The providers from which layer specs take their classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu.layers.norms import Norm
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases

if TYPE_CHECKING:
    from megatron.core.models.backends import LocalSpecProvider


def require(original: Callable[..., None], requirement: str, *args: Any, **kwargs: Any) -> None:
    """Check that a package is installed, unless it is Transformer Engine, for which we stand in."""
    if requirement != "transformer_engine":
        original(requirement, *args, **kwargs)


def layer_norm(self: LocalSpecProvider, *args: Any, **kwargs: Any) -> type:
    """Give local layers the norm that the config names, whether or not apex is installed."""
    return Norm


def patch(patcher: Patcher) -> None:
    module = "megatron.core.models.backends"
    patcher.wrap(
        f"{module}.require", require, why="TE specs may be built", releases=Releases(since="0.20")
    )
    patcher.replace(
        f"{module}.LocalSpecProvider.layer_norm",
        layer_norm,
        why="Local layers take the norm that the config names, with or without apex",
        releases=Releases(since="0.13"),
    )

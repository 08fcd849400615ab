"""The MLP, whose GELU is exact on an NPU too unless the tanh form is asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu.layers.gelu import use_exact_gelu
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.transformer.mlp import MLP


def mlp_init(original: Callable[..., None], self: MLP, *args: Any, **kwargs: Any) -> None:
    """Build the MLP, and choose its GELU."""
    original(self, *args, **kwargs)
    use_exact_gelu(self)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.mlp.MLP.__init__",
        mlp_init,
        why="On an NPU F.gelu silently computes the tanh form",
    )

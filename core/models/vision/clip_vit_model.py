"""CLIP's vision transformer, whose default norms cannot be built without Transformer Engine."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from megatron_npu.core.extensions.transformer_engine.layers import TENorm
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.models.vision.clip_vit_model import CLIPViTModel


def model_init(
    original: Callable[..., None], self: CLIPViTModel, *args: Any, **kwargs: Any
) -> None:
    """Build the model, with our norm wherever it would fall back on torch's."""
    call = inspect.signature(original).bind(self, *args, **kwargs)
    for name in ("ln_pre_impl", "ln_post_impl"):
        if call.arguments.get(name, nn.LayerNorm) is nn.LayerNorm:
            call.arguments[name] = TENorm
    original(*call.args, **call.kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.vision.clip_vit_model.CLIPViTModel.__init__",
        model_init,
        why="torch's LayerNorm takes no config",
    )

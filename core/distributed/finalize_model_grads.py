"""The all-reduce of gradients between pipeline stages that share an embedding."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from megatron_npu.checkpoints.weights import innermost
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.models.common.language_module.language_module import LanguageModule


def reduce_embedding_grads(
    original: Callable[..., None], model: list[nn.Module], *args: Any, **kwargs: Any
) -> None:
    """Sum the tied embedding's gradient over the first and the last stage, unless it is frozen."""
    if not any(_has_frozen_tied_weight(innermost(chunk)) for chunk in model):
        original(model, *args, **kwargs)


def _has_frozen_tied_weight(chunk: LanguageModule) -> bool:
    if not getattr(chunk, "share_embeddings_and_output_weights", False):
        return False
    if not (getattr(chunk, "pre_process", False) or getattr(chunk, "post_process", False)):
        return False
    weight = chunk.shared_embedding_or_output_weight()
    return weight is not None and not weight.requires_grad


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.distributed.finalize_model_grads._allreduce_word_embedding_grads",
        reduce_embedding_grads,
        why="A frozen embedding has no gradient for the stages to sum",
    )

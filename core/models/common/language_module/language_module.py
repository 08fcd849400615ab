"""The loss of every language model, also if its logits were gathered over the vocabulary."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron.core.tensor_parallel import mappings
from torch import Tensor

from megatron_npu import compat
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.models.common.language_module.language_module import LanguageModule


def compute_language_model_loss(
    original: Callable[..., Tensor],
    self: LanguageModule,
    labels: Tensor,
    logits: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Return the cross entropy. It sums over the ranks, so each must hold only its own columns."""
    is_whole = logits.shape[-1] == getattr(self, "vocab_size", None)
    if is_whole and self.config.tensor_model_parallel_size > 1:
        split = mappings.scatter_to_tensor_model_parallel_region
        logits = compat.communicate(split, logits, compat.tensor_parallel_group(self))
    return original(self, labels, logits, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.common.language_module.language_module."
        "LanguageModule.compute_language_model_loss",
        compute_language_model_loss,
        why="Gathered logits would be counted once for each tensor-parallel rank",
    )

"""The embedding of a language model, with our options for a norm and multipliers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu.features import embedding_options
from megatron_npu.patching import Patcher

if TYPE_CHECKING:
    from megatron.core.models.common.embeddings.language_model_embedding import (
        LanguageModelEmbedding,
    )


def embedding_init(
    original: Callable[..., None], self: LanguageModelEmbedding, *args: Any, **kwargs: Any
) -> None:
    """Build the embedding, and add the options that its config sets."""
    original(self, *args, **kwargs)
    embedding_options.add_options(self, self.config)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.common.embeddings.language_model_embedding."
        "LanguageModelEmbedding.__init__",
        embedding_init,
        why="--embed-layernorm, --embedding-multiplier-scale and --input-embeds-norm",
    )

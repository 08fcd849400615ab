"""Three options that change a model's embedding.

`embed_layernorm` puts a LayerNorm after the word embedding, and `embedding_multiplier_scale`
multiplies the result. `input_embeds_norm` multiplies the whole embedding by the square root of the
hidden size.
"""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING, Any

from megatron.core.transformer.utils import sharded_state_dict_default
from torch import Tensor

from megatron_npu import compat
from megatron_npu.layers.norms import LayerNorm

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.mapping import ShardedStateDict
    from megatron.core.models.common.embeddings.language_model_embedding import (
        LanguageModelEmbedding,
    )
    from megatron.core.tensor_parallel import VocabParallelEmbedding
    from megatron.core.transformer import MegatronModule, TransformerConfig


def add_options(embedding: LanguageModelEmbedding, config: TransformerConfig) -> None:
    """Hook the options that the config sets onto an embedding, core's or legacy's."""
    config, words = copy.copy(config), embedding.word_embeddings
    if config.embed_layernorm:
        if config.normalization != "LayerNorm":  # the RMSNorm's offset does not apply here
            config.normalization, config.layernorm_zero_centered_gamma = "LayerNorm", False
        config.sequence_parallel = words.reduce_scatter_embeddings  # else it sees all positions
        words.norm = LayerNorm(config, config.hidden_size, config.layernorm_epsilon)
        words.register_forward_hook(_normalize)
    if config.embedding_multiplier_scale not in (None, 1):
        words.multiplier = config.embedding_multiplier_scale
        words.register_forward_hook(_multiply)
    if config.input_embeds_norm:
        embedding.multiplier = math.sqrt(config.hidden_size)
        embedding.register_forward_hook(_multiply)


def _normalize(module: MegatronModule, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
    return module.norm(output)


def _multiply(module: MegatronModule, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
    return output * module.multiplier


def sharded_norm(
    words: VocabParallelEmbedding,
    prefix: str,
    sharded_offsets: tuple[Any, ...],
    metadata: dict[str, Any] | None,
) -> ShardedStateDict:
    """Return the checkpoint entries of a word embedding's norm, or none if it has no norm."""
    if not hasattr(words, "norm"):
        return {}
    groups = compat.sharding_keywords(
        sharded_state_dict_default, compat.tensor_parallel_group(words)
    )
    return sharded_state_dict_default(
        words.norm, f"{prefix}norm.", sharded_offsets, metadata, **groups
    )

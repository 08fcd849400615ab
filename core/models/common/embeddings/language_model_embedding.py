"""A norm after the word embedding, and multipliers of it."""

import copy
import math
from collections.abc import Callable
from typing import Any

from megatron.core.transformer.utils import sharded_state_dict_default
from torch import Tensor

from megatron_npu.core.ops.norm.torch_norm import LayerNorm
from megatron_npu.core.parallel_state import tensor_parallel_group
from megatron_npu.patching import Patcher
from megatron_npu.patching.signatures import taken_by


def embedding_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    add_options(self, self.config)


def add_options(embedding: Any, config: Any) -> None:
    config, words = copy.copy(config), embedding.word_embeddings
    if config.embed_layernorm:
        if config.normalization != "LayerNorm":  # whose offset is not this norm's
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


def _normalize(module: Any, inputs: Any, output: Tensor) -> Tensor:
    return module.norm(output)


def _multiply(module: Any, inputs: Any, output: Tensor) -> Tensor:
    return output * module.multiplier


def sharded_state_dict(
    original: Callable[..., dict[str, Any]], self: Any, prefix: str = "", *args: Any, **kwargs: Any
) -> dict[str, Any]:
    state = original(self, prefix, *args, **kwargs)
    if hasattr(self, "norm"):
        kwargs |= taken_by(sharded_state_dict_default, tp_group=tensor_parallel_group(self))
        state |= sharded_state_dict_default(self.norm, f"{prefix}norm.", *args, **kwargs)
    return state


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.common.embeddings.language_model_embedding."
        "LanguageModelEmbedding.__init__",
        embedding_init,
        why="--embed-layernorm, --embedding-multiplier-scale and --input-embeds-norm",
    )
    patcher.wrap(
        "megatron.core.tensor_parallel.layers.VocabParallelEmbedding.sharded_state_dict",
        sharded_state_dict,
        why="The embedding's norm is saved with it",
    )

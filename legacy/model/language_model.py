"""Legacy's language model, with the options for its embeddings that upstream ignores."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from megatron_npu.core.transformer.module import settle
from megatron_npu.features.embedding_options import add_options
from megatron_npu.patching import Patcher, shadowing
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.legacy.model.language_model import TransformerLanguageModel


_MODULE = "megatron.legacy.model.language_model"


def model_init(
    original: Callable[..., None],
    self: TransformerLanguageModel,
    config: TransformerConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Build the model with RoPE's base and scaling, and add the embedding's options."""
    settle(config)
    upstream, flags = importlib.import_module(_MODULE), options.parsed_arguments()
    rotary = functools.partial(
        upstream.RotaryEmbedding,
        rotary_base=flags.rotary_base,
        rotary_interleaved=config.rotary_interleaved,
        rope_scaling=flags.use_rope_scaling,
        rope_scaling_factor=flags.rope_scaling_factor,
    )
    with shadowing(upstream, RotaryEmbedding=rotary):
        original(self, config, *args, **kwargs)
    if self.pre_process:
        add_options(self.embedding, config)


def forward(
    original: Callable[..., Any],
    self: TransformerLanguageModel,
    enc_input_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run the model, with RoPE's angles for the length of this batch."""
    if self.pre_process:
        self.seq_length = enc_input_ids.shape[1]
    else:
        flags = options.parsed_arguments()
        parts = flags.tensor_model_parallel_size if flags.sequence_parallel else 1
        self.seq_length = len(self.encoder.input_tensor) * parts
    return original(self, enc_input_ids, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    model = f"{_MODULE}.TransformerLanguageModel"
    patcher.wrap(
        f"{model}.__init__",
        model_init,
        why="Upstream ignores RoPE's base and the embedding's options",
    )
    patcher.wrap(f"{model}.forward", forward, why="RoPE follows the length of each batch")

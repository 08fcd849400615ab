"""Legacy's embeddings: the options that stock's ignore, and RoPE for the length at hand."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from megatron_npu.core.models.common.embeddings.language_model_embedding import add_options
from megatron_npu.core.transformer.module import settle
from megatron_npu.patching import Patcher, shadowing
from megatron_npu.settings import options

_MODULE = "megatron.legacy.model.language_model"


def model_init(
    original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    settle(config)
    stock, flags = importlib.import_module(_MODULE), options.parsed_arguments()
    rotary = functools.partial(
        stock.RotaryEmbedding,
        rotary_base=flags.rotary_base,
        rotary_interleaved=config.rotary_interleaved,
        rope_scaling=flags.use_rope_scaling,
        rope_scaling_factor=flags.rope_scaling_factor,
    )
    with shadowing(stock, RotaryEmbedding=rotary):
        original(self, config, *args, **kwargs)
    if self.pre_process:
        add_options(self.embedding, config)


def forward(
    original: Callable[..., Any], self: Any, enc_input_ids: Any, *args: Any, **kwargs: Any
) -> Any:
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
        f"{model}.__init__", model_init, why="Stock ignores RoPE's base and the embedding's options"
    )
    patcher.wrap(f"{model}.forward", forward, why="RoPE follows the length of each batch")

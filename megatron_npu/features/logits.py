"""Three options that change a GPT's logits.

`output_multiplier_scale` multiplies them, and `output_logit_softcapping` bounds them.
`valid_vocab_size` gives no probability to the rows that only pad the vocabulary.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megatron_npu import compat
from megatron_npu.errors import OptionError

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.tensor_parallel import ColumnParallelLinear


def add_output_options(model: GPTModel) -> None:
    """Hook the options that the config sets onto the output layer, if this stage has it."""
    valid, scale = model.config.valid_vocab_size, model.config.output_multiplier_scale
    if valid and valid > model.vocab_size:
        raise OptionError(
            f"valid_vocab_size is {valid}, but the model's vocabulary has only {model.vocab_size} "
            "tokens. Raise --padded-vocab-size, or leave it out."
        )
    if (layer := getattr(model, "output_layer", None)) is None:
        return
    if scale not in (None, 1):  # the layer is linear, and its input is the smaller tensor
        layer.register_forward_pre_hook(functools.partial(_scale_input, scale))
    if model.config.output_logit_softcapping:
        layer.register_forward_hook(soft_cap)
    if valid and valid < model.vocab_size:
        layer.register_forward_hook(mask_padding)


def _scale_input(
    scale: float, layer: ColumnParallelLinear, inputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    return inputs[0] * scale, *inputs[1:]


def soft_cap(
    layer: ColumnParallelLinear, inputs: tuple[Any, ...], outputs: tuple[Any, Any]
) -> tuple[Any, Any]:
    """A forward hook that bounds the logits."""
    (logits, bias), cap = outputs, layer.config.output_logit_softcapping
    if not isinstance(logits, Tensor):  # the fused loss bounds them itself
        return outputs
    return (logits / cap).tanh() * cap, bias


def mask_padding(
    layer: ColumnParallelLinear, inputs: tuple[Any, ...], outputs: tuple[Any, Any]
) -> tuple[Any, Any]:
    """A forward hook that sets the logits of the vocabulary's padding to the lowest value."""
    logits, bias = outputs
    if not isinstance(logits, Tensor):  # the fused loss masks them itself
        return outputs
    width = logits.shape[-1]
    first = 0 if width == layer.output_size else compat.tensor_parallel_group(layer).rank() * width
    tokens = torch.arange(first, first + width, device=logits.device)
    is_padding = tokens >= layer.config.valid_vocab_size
    return logits.masked_fill(is_padding, torch.finfo(logits.dtype).min), bias

"""A multiplier of the logits, and no probability for the rows that only pad the vocabulary."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.parallel_state import tensor_parallel_group
from megatron_npu.errors import OptionError
from megatron_npu.patching import Patcher


def model_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    valid, scale = self.config.valid_vocab_size, self.config.output_multiplier_scale
    if valid and valid > self.vocab_size:
        raise OptionError(
            f"valid_vocab_size is {valid}, but the model's vocabulary has only {self.vocab_size} "
            "tokens. Raise --padded-vocab-size, or leave it out."
        )
    if (layer := getattr(self, "output_layer", None)) is None:
        return
    if scale not in (None, 1):  # the layer is linear, and its input is the smaller tensor
        layer.register_forward_pre_hook(functools.partial(_scale_input, scale))
    if valid and valid < self.vocab_size:
        layer.register_forward_hook(mask_padding)


def _scale_input(scale: float, layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return inputs[0] * scale, *inputs[1:]


def mask_padding(layer: Any, inputs: Any, outputs: tuple[Any, Any]) -> tuple[Any, Any]:
    logits, bias = outputs
    if not isinstance(logits, Tensor):  # the fused loss masks them itself
        return outputs
    width = logits.shape[-1]
    first = 0 if width == layer.output_size else tensor_parallel_group(layer).rank() * width
    tokens = torch.arange(first, first + width, device=logits.device)
    is_padding = tokens >= layer.config.valid_vocab_size
    return logits.masked_fill(is_padding, torch.finfo(logits.dtype).min), bias


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.models.gpt.gpt_model.GPTModel.__init__",
        model_init,
        why="--output-multiplier-scale and --valid-vocab-size",
    )

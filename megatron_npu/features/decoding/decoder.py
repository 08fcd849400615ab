"""Run a GPT over a cache of keys and values, across its tensor and pipeline ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from megatron.core.inference.contexts import StaticInferenceContext
from torch import Tensor, nn

from megatron_npu.checkpoints.weights import innermost
from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.features.decoding.stages import through_stages
from megatron_npu.log import notice
from megatron_npu.settings import variants

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel


class Decoder:
    """Feeds tokens to a model a few at a time, for `rows` sequences of up to `length` tokens."""

    def __init__(self, model: GPTModel, rows: int, length: int) -> None:
        model = innermost(model)
        config = model.config
        if config.sequence_parallel or config.virtual_pipeline_model_parallel_size:
            raise UnsupportedError(
                "Generation needs a model without sequence parallelism or virtual stages."
            )
        if (
            model.position_embedding_type == "learned_absolute"
            and length > model.max_sequence_length
        ):
            raise OptionError(
                f"The prompt and the new tokens need {length} positions, and the model has "
                f"{model.max_sequence_length}. Lower max_new_tokens, or shorten the prompt."
            )
        self._model, self._context = model, StaticInferenceContext(rows, length)
        self._all_tokens = None  # which a model without a cache reads again for each new one
        if variants.of(config):
            notice("Sparse and linear attention have no cache, so generation is slow.")
            self._all_tokens = torch.empty(rows, 0, dtype=torch.long)
        self.vocabulary = config.valid_vocab_size or model.vocab_size

    def reorder(self, rows: Tensor) -> None:
        """Rearrange the cache, so that row i continues what was row `rows[i]`."""
        if self._all_tokens is not None:
            self._all_tokens = self._all_tokens[rows.cpu()]
        cache, index = self._context.key_value_memory_dict, rows.cuda()
        for layer, tensors in cache.items():
            cache[layer] = tuple(tensor.index_select(1, index) for tensor in tensors)

    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> Tensor:
        """Take more tokens [rows, n], and return the next token's logits on every rank's host."""
        if self._all_tokens is not None:
            tokens = self._all_tokens = torch.cat([self._all_tokens, tokens.cpu()], 1)

        def forward() -> Tensor:
            output = self._forward(tokens)
            return output[:, -1, : self.vocabulary] if self._model.post_process else output

        return through_stages(self._model, tokens.shape, forward, (len(tokens), self.vocabulary))

    def _forward(self, tokens: Tensor) -> Tensor:
        model, context = self._model, self._context
        start, was_training = context.sequence_len_offset, model.training
        positions = torch.arange(start, start + tokens.shape[1]).repeat(len(tokens), 1)
        head = getattr(model, "output_layer", None)  # which legacy models do not call
        hook = None if head is None else head.register_forward_pre_hook(_last_position)
        try:
            output = model.eval()(
                tokens.cuda(),
                positions.cuda(),
                None,
                inference_context=context if self._all_tokens is None else None,
                runtime_gather_output=True,
            )
        finally:
            model.train(was_training)
            if hook:
                hook.remove()
        if self._all_tokens is None:
            context.sequence_len_offset += tokens.shape[1]
            context.enable_decode_mode()
        return output


def _last_position(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook that spares the output layer all positions but the last."""
    return inputs[0][-1:], *inputs[1:]

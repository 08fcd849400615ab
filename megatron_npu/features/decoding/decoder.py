"""Run a GPT over a cache of keys and values, across its tensor and pipeline ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.inference.contexts import StaticInferenceContext
from torch import Tensor, nn

from megatron_npu.checkpoints.weights import innermost
from megatron_npu.errors import OptionError, UnsupportedError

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
        self.vocabulary = config.valid_vocab_size or model.vocab_size

    def reorder(self, rows: Tensor) -> None:
        """Rearrange the cache, so that row i continues what was row `rows[i]`."""
        cache, index = self._context.key_value_memory_dict, rows.cuda()
        for layer, tensors in cache.items():
            cache[layer] = tuple(tensor.index_select(1, index) for tensor in tensors)

    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> Tensor:
        """Take more tokens [rows, n], and return the next token's logits on every rank's host."""
        model, group = self._model, parallel_state.get_pipeline_model_parallel_group()
        stages, (rows, count) = dist.get_process_group_ranks(group), tokens.shape
        if not model.pre_process:
            config = model.config
            dtype = torch.float32 if config.fp32_residual_connection else config.params_dtype
            hidden = torch.empty(count, rows, config.hidden_size, dtype=dtype, device="cuda")
            dist.recv(hidden, stages[group.rank() - 1], group)
            model.set_input_tensor(hidden)
        output = self._forward(tokens)
        if model.post_process:
            logits = output[:, -1, : self.vocabulary].float().contiguous()
        else:
            dist.send(output.contiguous(), stages[group.rank() + 1], group)
            logits = torch.empty(rows, self.vocabulary, device="cuda")
        if len(stages) > 1:
            dist.broadcast(logits, stages[-1], group)
        return logits.cpu()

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
                inference_context=context,
                runtime_gather_output=True,
            )
        finally:
            model.train(was_training)
            if hook:
                hook.remove()
        context.sequence_len_offset += tokens.shape[1]
        context.enable_decode_mode()
        return output


def _last_position(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook that spares the output layer all positions but the last."""
    return inputs[0][-1:], *inputs[1:]

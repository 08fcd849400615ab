"""Legacy's GPT, with the fused loss, LoRA and generation."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_npu import compat
from megatron_npu.checkpoints.formats.torch_dist import tracked
from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.features import micro_batch
from megatron_npu.features.fused_loss import loss_per_token
from megatron_npu.features.lora.models import add_adapters
from megatron_npu.ops.main_grad import main_grad_of
from megatron_npu.patching import Patcher, shadowing
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.legacy.model import GPTModel


def model_init(original: Callable[..., None], self: GPTModel, *args: Any, **kwargs: Any) -> None:
    """Build the model, with the attributes that core's GPT has, and add LoRA's adapters."""
    original(self, *args, **kwargs)
    flags = options.parsed_arguments()
    # As core's GPT has them.
    self.vocab_size = flags.padded_vocab_size
    self.max_sequence_length = flags.max_position_embeddings
    self.position_embedding_type = flags.position_embedding_type
    self.vp_stage = None
    if compat.MODEL_HAS_PG_COLLECTION:
        groups = importlib.import_module("megatron.core.process_groups_config")
        self.pg_collection = groups.ProcessGroupCollection.use_mpu_process_groups()
    add_adapters(self, getattr(self.language_model, "embedding", None))


def forward(
    original: Callable[..., Any],
    self: GPTModel,
    *args: Any,
    runtime_gather_output: bool = False,
    loss_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Run the model, and accept the two further keywords with which core's GPT is called."""
    args, kwargs = micro_batch.with_attention_mask(args, kwargs)
    with shadowing(self, parallel_output=self.parallel_output and not runtime_gather_output):
        return original(self, *args, **kwargs)


def post_processing(
    original: Callable[..., Tensor],
    lm_output: Tensor,
    labels: Tensor | None,
    logit_weights: Tensor,
    parallel_output: bool,
    fp16_lm_cross_entropy: bool,
) -> Tensor:
    """Return the logits or the loss. The loss is fused with the output layer if that is allowed."""
    flags = options.parsed_arguments()
    parallel_output = parallel_output or labels is not None  # the loss takes each rank's columns
    if labels is not None and options.fuses(flags, "cross_entropy"):
        group = parallel_state.get_tensor_model_parallel_group()
        return loss_per_token(lm_output, logit_weights, labels, group, flags.sequence_parallel)
    accumulates = main_grad_of(logit_weights) is not None  # which a frozen weight does not
    with shadowing(flags, gradient_accumulation_fusion=accumulates):
        return original(lm_output, labels, logit_weights, parallel_output, fp16_lm_cross_entropy)


def load_state_dict(
    original: Callable[..., None], self: GPTModel, state_dict: dict[str, Any], strict: bool = True
) -> None:
    """Load weights, and not strictly under LoRA: a checkpoint holds the base or the adapters."""
    original(self, state_dict, strict and not self.config.lora_target_modules)


def from_pretrained(
    cls: type, model_provider: Callable[..., Any], pretrained_model_name_or_path: Any = None
) -> Any:
    """Build this rank's part of a model, and load the named checkpoint or the one at --load."""
    from megatron_npu.checkpoints.weights import load_file

    training, flags = importlib.import_module("megatron.training"), options.parsed_arguments()
    if not (folder := pretrained_model_name_or_path or flags.load):
        raise OptionError("Name a checkpoint, here or with --load.")
    [model] = training.get_model(model_provider, wrap_with_ddp=False)
    model = getattr(model, "module", model)
    load_file(model, tracked(Path(folder)))
    return model.eval()


def generate(
    self: GPTModel, input_ids: Any, *, max_length: int = 128, stream: bool = False, **settings: Any
) -> Iterator[int] | list[int]:
    """Return the tokens after one prompt. `settings` are those of `generation.generate`."""
    from megatron_npu.features.decoding import search

    if parallel_state.get_data_parallel_world_size() > 1:
        raise UnsupportedError("Generation runs on one replica. Launch only the model's ranks.")
    prompt = torch.as_tensor(input_ids).squeeze(0).tolist()
    prompt = prompt if isinstance(prompt, list) else [prompt]
    settings.setdefault("max_new_tokens", max_length - len(prompt))
    if stream:
        return search.stream(self, prompt, **settings)
    return search.generate(self, prompt, **settings)


def patch(patcher: Patcher) -> None:
    module = "megatron.legacy.model.gpt_model"
    why = "LoRA, `from_pretrained` and `generate`"
    patcher.wrap(f"{module}.GPTModel.__init__", model_init, why=why)
    patcher.wrap(f"{module}.GPTModel.forward", forward, why=why)
    patcher.wrap(f"{module}.GPTModel.load_state_dict", load_state_dict, why=why)
    methods = {"from_pretrained": classmethod(from_pretrained), "generate": generate}
    patcher.add(f"{module}.GPTModel", methods, why=why)
    patcher.wrap(
        f"{module}.post_language_model_processing",
        post_processing,
        why="The output layer and the loss run fused, in chunks of the vocabulary",
    )

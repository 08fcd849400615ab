"""GPTModel. Every feature that changes how it is built or run is called from here."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu import compat
from megatron_npu.errors import UnsupportedError
from megatron_npu.features import (
    alibi,
    fused_loss,
    logits,
    micro_batch,
    recomputed_layers,
    script_settings,
    sublayers,
)
from megatron_npu.features.lora.models import add_adapters
from megatron_npu.layers.packed_seq_params import is_packed
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.settings.options import get, parsed_arguments

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel


def model_init(original: Callable[..., None], self: GPTModel, *args: Any, **kwargs: Any) -> None:
    """Build the model, and then add the features that its config asks for."""
    call = inspect.signature(original).bind(self, *args, **kwargs)
    script_settings.complete(call)
    original(*call.args, **call.kwargs)
    script_settings.refuse_dropped_norms(self)
    _tie_under_mtp(self)
    alibi.add_position_bias(self)
    sublayers.add_rope_for_windows(self)
    logits.add_output_options(self)
    add_adapters(self, getattr(self, "embedding", None) if self.pre_process else None)


def _tie_under_mtp(model: GPTModel) -> None:
    """Treat a last stage that has MTP's embedding as Megatron treats a model without stages.

    DDP must add the embedding's gradient to the output layer's. And the output layer needs no
    weight of its own: nothing reads the one that it has, and it makes a distributed save fail.
    """
    has_both = model.post_process and hasattr(model, "embedding")
    if not (has_both and model.share_embeddings_and_output_weights):
        return
    model.shared_embedding_or_output_weight().zero_out_wgrad = True
    # Checkpoints in the torch format hold optimizer state for it.
    if get(parsed_arguments(), "ckpt_format") != "torch":
        model.output_layer.weight = None


def forward(original: Callable[..., Any], self: GPTModel, *args: Any, **kwargs: Any) -> Any:
    """Run the model with the batch's mask. 0.12 has the loss in here, and not in `postprocess`."""
    args, kwargs = micro_batch.with_attention_mask(args, kwargs)
    fused_loss.announce(original, self, *args, **kwargs)
    if compat.GPT_HAS_POSTPROCESS:
        return original(self, *args, **kwargs)
    return fused_loss.run_model(original, self, *args, **kwargs)


def postprocess(original: Callable[..., Any], self: GPTModel, *args: Any, **kwargs: Any) -> Any:
    """Run the output layer and the loss, fused if only the loss is wanted."""
    return fused_loss.run_model(original, self, *args, **kwargs)


def build_schedule_plan(
    original: Callable[..., Any], self: GPTModel, *args: Any, **kwargs: Any
) -> Any:
    """Plan a micro-batch for the combined 1F1B schedule, as `forward` would run it."""
    args, kwargs = micro_batch.with_attention_mask(args, kwargs)
    with recomputed_layers.in_stage(self.config, self.vp_stage):
        return original(self, *args, **kwargs)


def refuse_packed_chunks(
    original: Callable[..., Any], self: GPTModel, *args: Any, **kwargs: Any
) -> Any:
    """Refuse packed input under YaRN and context parallelism, whose angles would be wrong."""
    is_split = self.position_embedding_type == "yarn" and self.config.context_parallel_size > 1
    if is_split and is_packed(kwargs.get("packed_seq_params")):
        raise UnsupportedError(
            "YaRN takes packed input under context parallelism from Megatron 0.16. Upgrade it, or "
            "pad the batch."
        )
    return original(self, *args, **kwargs)


def patch(patcher: Patcher) -> None:
    model = "megatron.core.models.gpt.gpt_model.GPTModel"
    patcher.wrap(
        f"{model}.__init__",
        model_init,
        why="RoPE's scaling that scripts drop, ALiBi, the logits' options and LoRA's adapters",
    )
    patcher.wrap(
        f"{model}.forward",
        forward,
        why="Every stage has the batch's mask, and in 0.12 the fused loss is called from here",
    )
    patcher.wrap(
        f"{model}._postprocess",
        postprocess,
        why="The output layer and the loss run fused, in chunks of the vocabulary",
        releases=compat.GPT_HAS_POSTPROCESS,
    )
    patcher.wrap(
        f"{model}.build_schedule_plan",
        build_schedule_plan,
        why="Every stage has the batch's mask, and recomputed layers may be counted per rank",
        releases=compat.HAS_COMBINED_1F1B,
    )
    patcher.wrap(
        f"{model}._preprocess",
        refuse_packed_chunks,
        why="YaRN's angles are cut for context parallelism as if the input were not packed",
        releases=Releases(since="0.15", before="0.16"),
    )

"""GPTModel. Every feature that changes how it is built or run is called from here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_npu.errors import UnsupportedError
from megatron_npu.features import alibi, fused_loss, logits
from megatron_npu.features.lora.models import add_adapters
from megatron_npu.layers.packed_seq_params import is_packed
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel


def model_init(original: Callable[..., None], self: GPTModel, *args: Any, **kwargs: Any) -> None:
    """Build the model, and then add the features that its config asks for."""
    original(self, *args, **kwargs)
    alibi.add_position_bias(self)
    logits.add_output_options(self)
    add_adapters(self, getattr(self, "embedding", None) if self.pre_process else None)


def forward(original: Callable[..., Any], self: GPTModel, *args: Any, **kwargs: Any) -> Any:
    """Run the model, with the output layer and the loss fused if only the loss is wanted."""
    return fused_loss.run_model(original, self, *args, **kwargs)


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
        why="ALiBi, --output-multiplier-scale, --valid-vocab-size and LoRA's adapters",
    )
    patcher.wrap(
        f"{model}.forward",
        forward,
        why="The output layer and the loss run fused, in chunks of the vocabulary",
    )
    patcher.wrap(
        f"{model}._preprocess",
        refuse_packed_chunks,
        why="YaRN's angles are cut for context parallelism as if the input were not packed",
        releases=Releases(since="0.15", before="0.16"),
    )

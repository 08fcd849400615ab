"""`position_embedding_type="alibi"`. Megatron adds no embedding for it; attention does the rest."""

from collections.abc import Callable
from typing import Any

from megatron_npu.core.transformer.dot_product_attention import DotProductAttention
from megatron_npu.errors import UnsupportedError
from megatron_npu.patching import Patcher


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for a power of two. Further heads go between its terms."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(step + 0.5 for step in range(heads - whole))]
    return tuple(2 ** (-8 * step / whole) for step in steps)


def model_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    is_ours = any(isinstance(module, DotProductAttention) for module in self.modules())
    if self.position_embedding_type == "relative" and is_ours:
        raise UnsupportedError(
            "Relative positions need an attention_bias, which is not supported. Use another "
            "position_embedding_type."
        )
    if self.position_embedding_type != "alibi":
        return
    for name, module in self.named_modules():
        if isinstance(module, DotProductAttention):
            module.use_alibi(alibi_slopes(module.config.num_attention_heads))
        elif name.endswith(".core_attention"):
            raise UnsupportedError(
                f"{type(module).__name__} has no ALiBi. Use Megatron's own attention in the spec."
            )


def patch(patcher: Patcher) -> None:
    for model in ("gpt.gpt_model.GPTModel", "bert.bert_model.BertModel", "T5.t5_model.T5Model"):
        patcher.wrap(
            f"megatron.core.models.{model}.__init__",
            model_init,
            why="ALiBi for causal layers, and a refusal for others",
        )

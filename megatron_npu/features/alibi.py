"""ALiBi, for `position_embedding_type="alibi"`.

Megatron adds no position embedding for a type that it does not know. Each attention layer then
biases its scores by distance, with one slope per head.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from megatron_npu.errors import UnsupportedError

if TYPE_CHECKING:
    from megatron.core.models.common.language_module.language_module import LanguageModule


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """Return each head's slope.

    For a power of two they form a geometric series. Any further heads get slopes between its terms.
    """
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(step + 0.5 for step in range(heads - whole))]
    return tuple(2 ** (-8 * step / whole) for step in steps)


def add_position_bias(model: LanguageModule) -> None:
    """Turn ALiBi on in each attention layer of a model that asks for it.

    Relative positions, the other kind of bias on the scores, are refused: our attention lacks them.
    """
    if model.position_embedding_type == "relative" and any(map(_has_alibi, model.modules())):
        raise UnsupportedError(
            "Relative positions need an attention_bias, which is not supported. Use another "
            "position_embedding_type."
        )
    if model.position_embedding_type != "alibi":
        return
    for name, module in model.named_modules():
        if _has_alibi(module):
            module.use_alibi(alibi_slopes(module.config.num_attention_heads))
        elif name.endswith(".core_attention"):
            raise UnsupportedError(
                f"{type(module).__name__} has no ALiBi. Use Megatron's own attention in the spec."
            )


def _has_alibi(module: nn.Module) -> bool:
    """Whether a module is our DotProductAttention, or a subclass of it."""
    return hasattr(type(module), "use_alibi")

"""The MLP's SwiGLU, as one operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from megatron_npu.ops import usage
from megatron_npu.ops.swiglu import swiglu
from megatron_npu.patching import Patcher


def bias_swiglu_impl(
    original: Callable[..., Tensor], input: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    """Add the bias, if there is one, and apply SwiGLU."""
    if _asks_for_more(*args, *kwargs.values()):
        return original(input, bias, *args, **kwargs)
    return swiglu(input, bias)


def weighted_bias_swiglu_impl(
    original: Callable[..., Tensor],
    input: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Do the same in an expert, and multiply by each token's probability."""
    if _asks_for_more(*args, *kwargs.values()):
        return original(input, bias, weights, *args, **kwargs)
    return swiglu(input, bias, weights.view(*input.shape[:-1], 1))


def _asks_for_more(*extras: Any) -> bool:
    """Whether a further argument is set. Those are for features that only Megatron's has."""
    if all(extra is None or extra is False for extra in extras):
        return False
    usage.fell_back("swiglu", "the fused SwiGLU can neither clamp nor offload", "Megatron's")
    return True


def patch(patcher: Patcher) -> None:
    for wrapper in (bias_swiglu_impl, weighted_bias_swiglu_impl):
        target = f"megatron.core.fusions.fused_bias_swiglu.{wrapper.__name__}"
        patcher.wrap(target, wrapper, why="Fused SwiGLU")

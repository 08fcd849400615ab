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
    if _asks_for_more(*args, *kwargs.values()):
        return original(input, bias, *args, **kwargs)
    return swiglu(input if bias is None else input + bias)


def weighted_bias_swiglu_impl(
    original: Callable[..., Tensor],
    input: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """An expert's SwiGLU, times each token's probability."""
    if _asks_for_more(*args, *kwargs.values()):
        return original(input, bias, weights, *args, **kwargs)
    output = swiglu(input if bias is None else input + bias)
    return (output * weights.view(*output.shape[:-1], 1)).to(input.dtype)


def _asks_for_more(*extras: Any) -> bool:
    if asks := any(extra is not None and extra is not False for extra in extras):
        usage.fell_back("swiglu", "the fused SwiGLU can neither clamp nor offload", "Megatron's")
    return asks


def patch(patcher: Patcher) -> None:
    for wrapper in (bias_swiglu_impl, weighted_bias_swiglu_impl):
        target = f"megatron.core.fusions.fused_bias_swiglu.{wrapper.__name__}"
        patcher.wrap(target, wrapper, why="Fused SwiGLU")

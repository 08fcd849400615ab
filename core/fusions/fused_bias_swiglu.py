"""The MLP's SwiGLU, as one operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from megatron_npu.log import notice
from megatron_npu.ops.swiglu import swiglu
from megatron_npu.patching import Patcher


def bias_swiglu_impl(
    original: Callable[..., Tensor], input: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    if any(extra is not None and extra is not False for extra in (*args, *kwargs.values())):
        notice("the fused SwiGLU can neither clamp nor offload; using Megatron's.")
        return original(input, bias, *args, **kwargs)
    return swiglu(input if bias is None else input + bias)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.fusions.fused_bias_swiglu.bias_swiglu_impl",
        bias_swiglu_impl,
        why="Fused SwiGLU",
    )

"""Choose between an operator's torch_npu kernel and its PyTorch form."""

from collections.abc import Callable, Mapping

import torch

from megatron_npu.ops import usage
from megatron_npu.ops.registry import OPERATOR_OF_KERNEL

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def takes_npu_kernel(
    kernel: str,
    x: torch.Tensor,
    limits: Callable[[], Mapping[str, bool]],
    instead: str = "the PyTorch form",
) -> bool:
    """Return whether `x` is on an NPU and within the kernel's limits, and record the choice.

    `limits` maps each thing that the kernel needs, in words, to whether the input meets it. It is a
    function so that other devices do not pay for the checks.
    """
    operator = OPERATOR_OF_KERNEL[kernel]
    if x.device.type != "npu":
        usage.ran(operator, usage.PYTORCH_FORM)
        return False
    if x.numel() == 0:
        return False
    common = {
        "a newer torch_npu": hasattr(torch.ops.npu, kernel),
        "fp16, bf16 or fp32": x.dtype in FLOAT_TYPES,
    }
    for limit, is_met in {**common, **limits()}.items():
        if not is_met:
            usage.fell_back(operator, f"{kernel} needs {limit}", f"{instead} for other inputs")
            return False
    usage.ran(operator, kernel)
    return True


def accumulation_type(x: torch.Tensor) -> torch.dtype:
    """Return the dtype in which to sum the values of `x`: fp32, or fp64 for an fp64 input."""
    return torch.promote_types(x.dtype, torch.float32)

"""Choose between an operator's torch_npu kernel and its PyTorch form."""

from collections.abc import Callable, Mapping

import torch

from megatron_npu.log import notice

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def takes_npu_kernel(
    kernel: str, x: torch.Tensor, limits: Callable[[], Mapping[str, bool]]
) -> bool:
    """Whether `x` is on an NPU and within the kernel's limits, given as {what it needs: is met}."""
    if x.device.type != "npu" or x.numel() == 0:
        return False
    for limit, is_met in {"fp16, bf16 or fp32": x.dtype in FLOAT_TYPES, **limits()}.items():
        if not is_met:
            notice(f"{kernel} needs {limit}; using the PyTorch form for other inputs.")
            return False
    return True


def accumulation_type(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)

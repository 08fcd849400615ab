"""Copy between the host and the device while the host goes on."""

from typing import Any

import torch
from torch import Tensor

from megatron_npu import backends
from megatron_npu.patching import ModuleOverlay


def to_device(tensor: Tensor, device: torch.device | str | int = "cuda") -> Tensor:
    """Return a tensor on the device. A copy from pageable memory would be a host sync."""
    if not tensor.is_cpu or str(device) == "cpu" or backends.activate().name == "cpu":
        return tensor.to(device)
    return (tensor if tensor.is_pinned() else tensor.pin_memory()).to(device, non_blocking=True)


class ToHost:
    """A copy to the host, which waits for it only when it needs the values."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._copied = tensor, None
        if not tensor.is_cpu:
            self._copy = torch.empty_like(tensor, device="cpu", pin_memory=True)
            self._copy.copy_(tensor, non_blocking=True)
            self._copied = torch.cuda.current_stream().record_event()

    def wait(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy


def _tensor(data: Any, *, device: Any = None, **settings: Any) -> Tensor:
    if device is None or settings.keys() - {"dtype"}:
        return torch.tensor(data, device=device, **settings)
    return to_device(torch.tensor(data, device="cpu", **settings), device)


# For a module of Megatron's that makes small tensors on the device in each step.
TORCH_WITHOUT_BLOCKING = ModuleOverlay(torch, tensor=_tensor)

"""The signal handler finds the device of an HCCL process group."""

from collections.abc import Callable

import torch

from megatron_npu import backends
from megatron_npu.patching import Patcher


def get_device(
    original: Callable[..., torch.device], local_rank: int | None = None
) -> torch.device:
    # Also spelt with a backend per device, as "npu:hccl,cpu:gloo".
    if "hccl" not in torch.distributed.get_backend():
        return original(local_rank)
    kind = backends.activate().name
    return torch.device(kind if local_rank is None else f"{kind}:{local_rank}")


def patch_signal_handler(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.dist_signal_handler.get_device",
        get_device,
        why="Upstream raises on HCCL",
    )

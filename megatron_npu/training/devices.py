"""Megatron's questions about the device that `torch.cuda` cannot answer for an NPU."""

import functools
from collections.abc import Callable

import torch

from megatron_npu.backends.redirect import CAPABILITY
from megatron_npu.patching import Patcher


def get_device(
    backend: str, original: Callable[..., torch.device], local_rank: int | None = None
) -> torch.device:
    # Also spelt with a backend per device, as "npu:hccl,cpu:gloo".
    if "hccl" in torch.distributed.get_backend():
        return torch.device(backend if local_rank is None else f"{backend}:{local_rank}")
    return original(local_rank)


def get_device_arch_version(backend: str, original: Callable[[], int]) -> int:
    return original() if backend == "cuda" else CAPABILITY[0]


def patch_devices(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.dist_signal_handler.get_device",
        functools.partial(get_device, patcher.backend.name),
        why="Stock raises on HCCL",
    )
    # The package re-exports it where utils.py has become utils/.
    patcher.wrap(
        "megatron.training.utils.get_device_arch_version",
        functools.partial(get_device_arch_version, patcher.backend.name),
        why="NPUs have no CUDA capability",
    )

"""Get and set the state of the backend's default generator, where Megatron asks for CUDA's."""

from typing import Any

import torch

from megatron_npu.patching import Patcher


def _default_generator(device: int | str | torch.device) -> torch.Generator:
    current = torch.cuda.current_device()  # this also creates the device's generators
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.cuda.default_generators[current if index in (None, -1) else index]


def _get_cuda_rng_state(
    device: int | str | torch.device = "cuda", clone: bool = False, graph_safe: bool = False
) -> Any:
    generator = _default_generator(device)
    if not graph_safe:
        return generator.get_state()
    return generator.clone_state() if clone else generator.graphsafe_get_state()


def _set_cuda_rng_state(
    new_state: Any, device: int | str | torch.device = -1, graph_safe: bool = False
) -> None:
    generator = _default_generator(device)
    if graph_safe:
        generator.graphsafe_set_state(new_state)
    else:
        generator.set_state(new_state)


def patch(patcher: Patcher) -> None:
    for function in (_get_cuda_rng_state, _set_cuda_rng_state):
        patcher.replace(
            f"megatron.core.tensor_parallel.random.{function.__name__}",
            function,
            why="Dropout and recomputation use the backend's generator",
        )

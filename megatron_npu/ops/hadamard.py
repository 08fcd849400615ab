"""The orthonormal Hadamard transform, as one GEMM."""

import functools

import torch
from torch import Tensor


def hadamard(x: Tensor) -> Tensor:
    """Rotate the last dimension, whose size is a power of two."""
    size = x.shape[-1]
    return x @ _signs(size, x.dtype, x.device) * size**-0.5


@functools.cache
def _signs(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        signs = torch.ones(1, 1, device="cpu")
        while len(signs) < size:
            signs = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), signs)
        return signs.to(device, dtype)

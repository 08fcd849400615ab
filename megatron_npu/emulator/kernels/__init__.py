"""Reference kernels for `npu::` operators, written from Ascend's documentation.

They share no code with `megatron_npu.ops`, so that agreement between the two means something.
Each refuses what the documentation rules out.
"""

from megatron_npu.emulator.kernels import (
    activations,
    attention,
    formats,
    mc2,
    norms,
    rotary,
    softmax,
)
from megatron_npu.emulator.kernels.registry import install

__all__ = ["activations", "attention", "formats", "install", "mc2", "norms", "rotary", "softmax"]

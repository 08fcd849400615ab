"""Reference kernels for torch_npu's operators, written from Ascend's documentation.

They share no code with `megatron_npu.ops`, so that agreement between the two means something.
Each refuses what the documentation rules out.
"""

from megatron_npu.emulator.kernels import (  # noqa: F401  importing one registers its kernels
    activations,
    aten,
    attention,
    decoding,
    experts,
    formats,
    loss,
    mc2,
    norms,
    registration,
    ring,
    rotary,
    softmax,
    sparse_attention,
)


def install() -> None:
    """Register the reference kernels of `npu::` operators, and the overrides of aten's."""
    registration.install()
    aten.install()

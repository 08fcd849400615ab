"""NVIDIA GPUs: Megatron's own device, so nothing is redirected."""

import torch

from megatron_npu.errors import SetupError


def install() -> None:
    """Check that there is a GPU."""
    if not torch.cuda.is_available():
        raise SetupError(
            f"The cuda backend was asked for, but torch {torch.__version__} sees no GPU. "
            "Check the driver and the torch build, or set MEGATRON_NPU_BACKEND=cpu."
        )

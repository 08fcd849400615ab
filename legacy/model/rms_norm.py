"""Legacy's RMSNorm, for the scripts that build this class themselves."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from megatron_npu.layers import norms
from megatron_npu.patching import Patcher
from megatron_npu.settings import options

if TYPE_CHECKING:
    from megatron.legacy.model.rms_norm import RMSNorm


def forward(self: RMSNorm, x: Tensor) -> Tensor:
    """Normalize with our operator, and with the offset if the command line asks for it."""
    args = options.parsed_arguments()
    offset, fused = options.value(args, "add_rmsnorm_offset"), options.fuses(args, "rms_norm")
    return norms.normalize(x, self.weight, None, self.eps, zero_centered=offset, fused=fused)


def patch(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.legacy.model.rms_norm.RMSNorm.forward",
        forward,
        why="The core overlay's fused norms, with --add-rmsnorm-offset",
    )

"""Megatron's handling of fp8 parameters, which it calls on even when there are none."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megatron_npu.errors import UnsupportedError
from megatron_npu.patching import Patcher


def quantize_param_shard(model_params: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
    """Refuse fp8 parameters. The distributed optimizer calls this on every step, even with none."""
    if len(model_params):
        raise UnsupportedError(
            "Atlas A2 and A3 have no fp8, so fp8 parameters cannot be updated. Train in bf16."
        )


def patch_fp8_utils(patcher: Patcher) -> None:
    """Let the distributed optimizer step without Transformer Engine."""
    patcher.replace(
        "megatron.core.fp8_utils.quantize_param_shard",
        quantize_param_shard,
        why="Works without TE when there is no fp8 parameter, and refuses when there is",
    )

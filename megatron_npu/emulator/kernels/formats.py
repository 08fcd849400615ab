"""The casts that torch_npu makes itself: when it loads a storage, and around some collectives."""

import torch
from torch import Tensor

from megatron_npu.emulator.kernels.registration import kernel, require

_PLAIN_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW all keep the elements in their usual order


@kernel
def npu_format_cast(input: Tensor, acl_format: int) -> Tensor:
    require(acl_format in _PLAIN_FORMATS, "acl_format", "be NCHW, ND or NCDHW in the emulator")
    return input.clone()


@kernel
def _npu_dtype_cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.to(dtype, copy=True)

"""Storage formats. torch_npu casts to one whenever it copies or loads a storage."""

from torch import Tensor

from megatron_npu.emulator.kernels.registration import kernel, require

_PLAIN_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW all keep the elements in their usual order


@kernel
def npu_format_cast(input: Tensor, acl_format: int) -> Tensor:
    require(acl_format in _PLAIN_FORMATS, "acl_format", "be NCHW, ND or NCDHW in the emulator")
    return input.clone()

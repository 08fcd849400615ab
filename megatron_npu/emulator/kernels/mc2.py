"""GEMMs fused with a collective, over the communicator that `hcom` names."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_npu.emulator.hccl.communicator import COMMUNICATORS, Communicator
from megatron_npu.emulator.kernels.registration import kernel, require
from megatron_npu.emulator.runtime import DeviceError

_first_hcom: str | None = None


def _communicator(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, bias: Tensor | None
) -> Communicator:
    global _first_hcom
    require(x1.dtype in (torch.float16, torch.bfloat16), "input", "be fp16 or bf16")
    require(x2.dtype == x1.dtype, "x2", "have the input's dtype")
    require(x1.dim() == 2 and x1.is_contiguous(), "input", "be a contiguous matrix")
    require(x2.dim() == 2 and len(x2) == x1.shape[1], "x2", "be a matrix with the input's k rows")
    require(x2.is_contiguous() or x2.t().is_contiguous(), "x2", "be contiguous or transposed")
    require(256 <= x1.shape[1] < 65535, "input", "have k from 256 to 65534")
    require(bias is None or bias.is_meta or not bias.any(), "bias", "be zero")
    group = next((each for each in COMMUNICATORS.values() if each.name == hcom), None)
    require(group and not group.is_destroyed, "hcom", "come from get_hccl_comm_name")
    assert group is not None
    require(world_size == group.size, "world_size", "be the communicator's size")
    if "Ascend910_93" in torch.get_device_module("npu").get_device_name():  # in a rehearsal
        require(world_size in (2, 4, 8, 16, 32), "world_size", "be 2, 4, 8, 16 or 32 on Atlas A3")
        return group
    require(world_size in (2, 4, 8), "world_size", "be 2, 4 or 8 on Atlas A2")
    if _first_hcom is None:
        _first_hcom = hcom
    require(hcom == _first_hcom, "hcom", "be the same in all of a process's calls on Atlas A2")
    return group


def _exchange(group: Communicator, name: str, parts: Sequence[Tensor]) -> list[Tensor]:
    """Send each rank its part. That is work of the kernel's own stream, and not of HCCL's."""
    if parts[0].is_meta:
        return list(parts)
    call = group.begin(f"{name} of {list(parts[0].shape)} {parts[0].dtype}")
    sent = [part.flatten().view(torch.uint8).numpy().data for part in parts]
    try:
        received = group.exchange(call, sent, topic="mc2")
    except DeviceError as error:
        raise RuntimeError(str(error)) from None
    return [torch.frombuffer(data, dtype=parts[0].dtype).view_as(parts[0]) for data in received]


@kernel
def npu_all_gather_base_mm(
    input: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None = None,
    gather_output: bool = True,
) -> tuple[Tensor, Tensor]:
    """All-gather the input and multiply it by `x2`. Return the gathered input too, if asked."""
    group = _communicator(input, x2, hcom, world_size, bias)
    gathered = torch.cat(_exchange(group, "npu_all_gather_base_mm", [input] * world_size))
    product = (gathered.float() @ x2.float()).to(input.dtype)
    return product, gathered if gather_output else input.new_empty(0)


@kernel
def npu_mm_reduce_scatter_base(
    input: Tensor, x2: Tensor, hcom: str, world_size: int, bias: Tensor | None = None
) -> Tensor:
    """Multiply the input by `x2`, and reduce-scatter the result's rows."""
    group = _communicator(input, x2, hcom, world_size, bias)
    require(len(input) % world_size == 0, "input", "have a multiple of world_size rows")
    product = (input.float() @ x2.float()).to(input.dtype)
    parts = _exchange(group, "npu_mm_reduce_scatter_base", product.chunk(world_size))
    return functools.reduce(torch.add, parts)

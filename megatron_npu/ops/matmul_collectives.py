"""A GEMM fused with its all-gather or its reduce-scatter (Ascend's MC2).

Neither operator has a derivative.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu.ops.dispatch import takes_npu_kernel


def all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return every rank's `x`, concatenated along the first dimension."""
    gathered = x.new_empty(group.size() * len(x), *x.shape[1:])
    dist.all_gather_into_tensor(gathered, x.contiguous(), group=group)
    return gathered


def all_gather_matmul(
    x: Tensor, weight: Tensor, group: dist.ProcessGroup, *, keep_gathered: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Stack every rank's x [m, k] and multiply by weight [k, n]. If asked, return the stack too."""
    if takes_npu_kernel("npu_all_gather_base_mm", x, lambda: _npu_limits(x, weight, group)):
        product, gathered = torch.ops.npu.npu_all_gather_base_mm(
            x.contiguous(), weight, _communicator(group), group.size(), gather_output=keep_gathered
        )
    else:
        gathered = all_gather(x, group)
        product = gathered @ weight
    return product, gathered if keep_gathered else None


def matmul_reduce_scatter(x: Tensor, weight: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Sum x [m, k] @ weight [k, n] over the ranks, and return this rank's share of the rows."""
    if len(x) % group.size():
        raise ValueError(f"{len(x)} rows cannot be scattered over {group.size()} ranks.")
    if takes_npu_kernel("npu_mm_reduce_scatter_base", x, lambda: _npu_limits(x, weight, group)):
        return torch.ops.npu.npu_mm_reduce_scatter_base(
            x.contiguous(), weight, _communicator(group), group.size()
        )
    share = x.new_empty(len(x) // group.size(), weight.shape[1])
    dist.reduce_scatter_tensor(share, x @ weight, group=group)
    return share


def is_atlas_a3() -> bool:
    return "Ascend910_93" in torch.cuda.get_device_name()


def _npu_limits(x: Tensor, weight: Tensor, group: dist.ProcessGroup) -> dict[str, bool]:
    limits = {
        "fp16 or bf16": x.element_size() == 2 and x.dtype == weight.dtype,
        "an inner dimension from 256 to 65534": 256 <= x.shape[1] < 65535,
    }
    if is_atlas_a3():
        return limits | {"2, 4, 8, 16 or 32 ranks": group.size() in (2, 4, 8, 16, 32)}
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", "8"))
    nodes = {rank // per_node for rank in dist.get_process_group_ranks(group)}
    return limits | {"2, 4 or 8 ranks on one node": group.size() in (2, 4, 8) and len(nodes) == 1}


def _communicator(group: dist.ProcessGroup) -> str:
    # This may create the communicator, which is safe here: every rank of the group comes by.
    hccl: Any = group._get_backend(torch.device("npu"))
    return hccl.get_hccl_comm_name(dist.get_rank())

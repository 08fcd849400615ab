"""Stand-ins for apex's multi-tensor norm and scale, on `_foreach` operators with no host sync."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from megatron_npu.ops import flat


def multi_tensor_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    per_tensor: bool,
    *args: object,
) -> tuple[Tensor, Tensor | None]:
    """Return the fp32 norm of all the tensors together, of shape [1], and if asked that of each."""
    tensors = [tensor for tensor_list in tensor_lists for tensor in tensor_list]
    if not tensors:
        return torch.zeros(1, device=noop_flag.device), None
    each = torch._foreach_norm(tensors, 2, dtype=torch.float32)
    norms = torch.stack([norm.to(noop_flag.device) for norm in each])  # FSDP may offload some
    return torch.linalg.vector_norm(norms).reshape(1), norms if per_tensor else None


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Sequence[Sequence[Tensor]], scale: float
) -> None:
    """Set each tensor of the second list to its partner in the first, times `scale`."""
    sources, destinations = (list(tensors) for tensors in tensor_lists)
    if not sources:
        return
    if all(source is destination for source, destination in zip(*tensor_lists, strict=True)):
        torch._foreach_mul_(destinations, scale)
    else:
        scaled = sources if scale == 1 else torch._foreach_mul(sources, scale)
        torch._foreach_copy_(destinations, scaled)


def local_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Return the norm of this rank's shards of all the tensors, on the device and of shape [1]."""
    shards = [flat.local(tensor) for tensor in tensors]
    return multi_tensor_l2norm(0, torch.empty(0, device="cuda"), [shards], False)[0]

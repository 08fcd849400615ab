"""FSDP's device mesh: the ranks that share a model's shards, and the replicas of those."""

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from megatron_npu import backends
from megatron_npu.errors import UnsupportedError


def device_mesh(group: ProcessGroup, sharding_size: int | None = None) -> DeviceMesh:
    """Return a mesh over `group`.

    With `sharding_size` it has two dimensions: that many consecutive ranks share the shards, and
    each such run of ranks is a replica.
    """
    device = backends.activate().name
    if sharding_size is None:
        return DeviceMesh.from_group(group, device, mesh_dim_names=("Shard",))
    if group.size() != dist.get_world_size():
        raise UnsupportedError("Replicated shards exclude model parallelism. Shard over all ranks.")
    ranks = torch.arange(group.size()).view(-1, sharding_size)
    return DeviceMesh(device, ranks, mesh_dim_names=("Replicate", "Shard"))


def shard_group(mesh: DeviceMesh) -> ProcessGroup:
    """Return the ranks that hold one copy of the model between them."""
    if mesh.ndim > 2:
        raise UnsupportedError(f"FSDP's mesh has one or two dimensions, not {mesh.ndim}.")
    return mesh.get_group(mesh.ndim - 1)

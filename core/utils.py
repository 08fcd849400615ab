"""Megatron's helpers for Transformer Engine's version, packed batches and gradient norms."""

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from megatron_npu.core.extensions import transformer_engine
from megatron_npu.features.fsdp.mesh import shard_group
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases
from megatron_npu.stubs.multi_tensor import multi_tensor_l2norm, multi_tensor_scale


def get_data_parallel_group_if_dtensor(
    tensor: Tensor, data_parallel_group: ProcessGroup | None = None
) -> ProcessGroup | None:
    """Return the group over which FSDP shards a tensor, or else the group found so far.

    Megatron asks about each tensor in turn, so a plain tensor must not erase the answer.
    """
    return shard_group(tensor.device_mesh) if isinstance(tensor, DTensor) else data_parallel_group


def patch_utils(patcher: Patcher) -> None:
    """Patch the helpers. This comes early, as modules ask for TE's version when imported."""
    module = "megatron.core.utils"
    patcher.replace(
        f"{module}.get_te_version",
        transformer_engine.get_te_version,
        why=f"Report TE {transformer_engine.TE_VERSION} to Megatron",
    )
    patcher.supply(
        module,
        {"tex": transformer_engine.TEX},
        why="Split a packed batch among context-parallel ranks",
        releases=Releases(since="0.16"),
    )
    patcher.replace(
        f"{module}.get_data_parallel_group_if_dtensor",
        get_data_parallel_group_if_dtensor,
        why="On a two-dimensional mesh, norms are summed over the shards only",
    )
    patcher.replace(
        f"{module}.local_multi_tensor_l2_norm",
        multi_tensor_l2norm,
        why="Upstream's gradient norm has a host sync per parameter",
    )
    patcher.replace(
        f"{module}.local_multi_tensor_scale",
        multi_tensor_scale,
        why="Upstream's clipping copies every gradient",
    )

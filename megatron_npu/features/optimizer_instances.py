"""The process groups that Megatron 0.12 lacks for several instances of the distributed optimizer.

Each instance holds the whole state, sharded over its share of the data-parallel ranks. 0.12 sums
the squared gradient norm over all instances, and has no such groups for the experts.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from megatron.core import parallel_state
from torch.distributed import ProcessGroup

from megatron_npu import compat
from megatron_npu.errors import OptionError
from megatron_npu.patching import shadowing

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.optimizer import MegatronOptimizer


class _Groups(NamedTuple):
    number: int  # of this rank's instance
    instance: ProcessGroup  # all of its ranks
    experts_within: ProcessGroup  # those that share this rank's experts
    experts_within_gloo: ProcessGroup
    experts_across: ProcessGroup  # the ranks of all instances that hold this shard of them


_groups: _Groups | None = None


def create_groups() -> None:
    """Build the groups, if the release and the layout need them. Call this on all ranks."""
    global _groups
    _groups = None
    if not compat.OPTIMIZER_INSTANCES_LACK_GROUPS:
        return
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    sharing = parallel_state.get_data_parallel_group(True, partial_data_parallel=True)
    count, index = replicas.size() // sharing.size(), replicas.rank() // sharing.size()
    if count == 1:
        return
    experts = parallel_state.get_expert_data_parallel_group()
    if experts.size() % count:
        raise OptionError(
            f"{count} optimizer instances cannot share {experts.size()} replicas of the experts. "
            "Lower the expert-parallel size."
        )
    same_experts = tuple(dist.get_process_group_ranks(experts))
    shard = experts.rank() % (experts.size() // count)
    _groups = _Groups(
        index,
        instance=_group_by(index),
        experts_within=_group_by((same_experts, index)),
        experts_within_gloo=_group_by((same_experts, index), "gloo"),
        experts_across=_group_by((same_experts, shard)),
    )


def _group_by(key: object, backend: str | None = None) -> ProcessGroup:
    """Group the ranks that pass the same key, and return this rank's group."""
    keys: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(keys, key)
    groups = {
        shared: dist.new_group([r for r, own in enumerate(keys) if own == shared], backend=backend)
        for shared in dict.fromkeys(keys)
    }
    return groups[key]


def ranks_of_this_instance() -> ProcessGroup | None:
    """Return the ranks that hold each gradient once between them. None means all ranks."""
    return _groups.instance if _groups else None


def expert_groups_of_one_instance() -> AbstractContextManager[None]:
    """Within this, Megatron shards the experts' state over the ranks of one instance."""
    if (groups := _groups) is None:
        return nullcontext()
    replicas = parallel_state.get_expert_data_parallel_world_size()
    return shadowing(
        parallel_state,
        get_expert_data_parallel_group=lambda: groups.experts_within,
        get_expert_data_parallel_group_gloo=lambda: groups.experts_within_gloo,
        get_expert_data_parallel_world_size=lambda: replicas,
        get_expert_model_parallel_world_size=lambda: 1,  # which DDP only asserts
    )


def join_expert_buckets(ddp: "DistributedDataParallel") -> None:
    """Have the experts' gradients summed over the instances that hold the same experts."""
    if _groups:
        for buckets in ddp.expert_parallel_bucket_groups:
            buckets.inter_distributed_optimizer_instance_group = _groups.experts_across


def number_instances(optimizer: "MegatronOptimizer") -> None:
    """Tell the experts' optimizer its instance too, so that only the first instance saves."""
    if _groups:
        for member in optimizer.chained_optimizers:
            member.distributed_optimizer_instance_id = _groups.number

"""Megatron's process groups. It builds them itself; we log them and keep NCCL's tuning off HCCL."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

from megatron_npu.backends import cluster
from megatron_npu.features import optimizer_instances
from megatron_npu.log import logger, notice
from megatron_npu.patching import Patcher
from megatron_npu.settings import options
from megatron_npu.settings.options.hccl_groups import NEWER_NAMES, ONLY_IN_MINDSPEED


def initialize_model_parallel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Build the groups, also for optimizer instances, and log those that this rank is in."""
    result = original(*args, **kwargs)
    optimizer_instances.create_groups()
    groups = {
        "tensor": parallel_state.get_tensor_model_parallel_group(),
        "pipeline": parallel_state.get_pipeline_model_parallel_group(),
        "data": parallel_state.get_data_parallel_group(),
        "expert": parallel_state.get_expert_model_parallel_group(),
    }
    members = [
        f"{name} {dist.get_process_group_ranks(group)}"
        for name, group in groups.items()
        if isinstance(group, dist.ProcessGroup)  # an encoder's pipeline groups are a list
    ]
    logger.info("Rank %d is in the groups: %s", dist.get_rank(), ", ".join(members))
    return result


def destroy_model_parallel(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Destroy the groups, and three globals that Megatron would keep for the next layout."""
    original(*args, **kwargs)
    parallel_state._EMBEDDING_GLOBAL_RANKS = parallel_state._POSITION_EMBEDDING_GLOBAL_RANKS = None
    if parallel_state._HIERARCHICAL_CONTEXT_PARALLEL_GROUPS:
        parallel_state._HIERARCHICAL_CONTEXT_PARALLEL_GROUPS = []


def get_nccl_options(
    backend: str, original: Callable[..., Any], pg_name: str, nccl_comm_cfgs: dict[str, Any]
) -> Any:
    """Return a group's options for the backend's own library of collectives."""
    if backend == "cuda":
        return original(pg_name, nccl_comm_cfgs)
    if pg_name in nccl_comm_cfgs:
        notice(f"NCCL's tuning of process groups has no effect on the {backend} backend.")
    if backend != "npu":
        return None
    sizes = options.value(options.parsed_arguments(), "hccl_group_buffer") or {}
    if idle := [name for name in sizes if name in ONLY_IN_MINDSPEED]:
        notice(f"--hccl-group-buffer names groups that only MindSpeed makes: {', '.join(idle)}.")
    name = NEWER_NAMES.get(pg_name, pg_name)
    return cluster.group_options(name, sizes.get(name))


def patch_parallel_state(patcher: Patcher) -> None:
    """Patch the set-up of the groups, and add the other names for the expert group."""
    module = "megatron.core.parallel_state"
    patcher.wrap(
        f"{module}.initialize_model_parallel",
        initialize_model_parallel,
        why="Log the groups that a rank is in, and on 0.12 add the optimizer instances' groups",
    )
    patcher.wrap(
        f"{module}.destroy_model_parallel",
        destroy_model_parallel,
        why="The embedding ranks and hierarchical groups of one layout would survive into the next",
    )
    patcher.wrap(
        f"{module}.get_nccl_options",
        functools.partial(get_nccl_options, patcher.backend.name),
        why="HCCL has other options than NCCL, among them the size of its buffer",
    )
    patcher.add(
        module,
        {
            "get_expert_parallel_group": parallel_state.get_expert_model_parallel_group,
            "get_expert_parallel_rank": parallel_state.get_expert_model_parallel_rank,
            "get_expert_parallel_world_size": parallel_state.get_expert_model_parallel_world_size,
        },
        why="ModelLink's names for the expert group",
    )

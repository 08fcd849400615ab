"""Save and resume a whole training state with megatron.core, in both of its formats."""

import inspect
import os

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core.optimizer import DistributedOptimizer

from tests.harness.workload import checkpoint_metadata


def _sharded_state(trainer, sharding, is_loading):
    state, how = trainer.weights(), {}
    if "metadata" in inspect.signature(DistributedOptimizer.sharded_state_dict).parameters:
        metadata = {"distrib_optim_sharding_type": sharding, "checkpoint_version": 3.1}
        how["metadata"] = checkpoint_metadata() | metadata
    elif trainer.job.distributed_optimizer:
        how["sharding_type"] = sharding
    optimizer = trainer.optimizer.sharded_state_dict(state, is_loading=is_loading, **how)
    return state | {"optimizer": optimizer}


def _own_file(folder, name):
    return os.path.join(folder, f"{name}-{dist.get_rank()}.pt")


def save(trainer, folder, sharding, **how):
    """`sharding` is "torch", or how a torch_dist checkpoint holds the distributed optimizer."""
    os.makedirs(f"{folder}/shards", exist_ok=True)
    if trainer.job.ddp.get("overlap_param_gather"):
        for model in trainer.wrapped:  # the last step's weights are not gathered yet
            model.start_param_sync(force_sync=True)
    tracker = tensor_parallel.get_cuda_rng_tracker()
    torch.save((torch.cuda.get_rng_state(), tracker.get_states()), _own_file(folder, "rng"))
    dist.barrier()
    if sharding != "torch":
        state = _sharded_state(trainer, sharding, is_loading=False)
        return dist_checkpointing.save(state, f"{folder}/shards", **how)
    state = [model.state_dict() for model in trainer.models], trainer.optimizer.state_dict()
    torch.save(state, _own_file(folder, "state"))
    if trainer.job.distributed_optimizer:
        trainer.optimizer.save_parameter_state(_own_file(folder, "moments"))
    return None


def load(trainer, folder, sharding, rng=True):
    if sharding == "torch":
        weights, optimizer = torch.load(_own_file(folder, "state"), "cpu", weights_only=False)
    else:
        template = _sharded_state(trainer, sharding, is_loading=True)
        state = dist_checkpointing.load(template, f"{folder}/shards")
        weights = [state[f"model{chunk}"] for chunk in range(len(trainer.models))]
        optimizer = state["optimizer"]
    for model, saved in zip(trainer.models, weights, strict=True):
        model.load_state_dict(saved, strict=False)  # as Megatron does once a strict load has failed
    trainer.optimizer.load_state_dict(optimizer)
    if sharding == "torch" and trainer.job.distributed_optimizer:
        trainer.optimizer.load_parameter_state(_own_file(folder, "moments"))
    if rng:
        default, tracked = torch.load(_own_file(folder, "rng"))
        torch.cuda.set_rng_state(default)
        tensor_parallel.get_cuda_rng_tracker().set_states(tracked)

"""The part of a run's state that lives on the host: its counters, schedule and random states."""

import copy
import random
from typing import Any

import numpy
import torch
from megatron.core import num_microbatches_calculator
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from megatron_npu import compat
from megatron_npu.features.clipping import STATISTICS
from megatron_npu.settings import options

# In plain values and tensors, so that it loads without trusting a pickle.
Progress = dict[str, Any]
_SAMPLES = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
FLOPS = "num_floating_point_operations_so_far"


def counters() -> Any:
    return compat.counters(options.parsed_arguments())


def capture(iteration: int, flops: float, optimizer: Any, scheduler: Any) -> Progress:
    kind, keys, *rest = numpy.random.get_state()
    return {
        "iteration": iteration,
        "flops": flops,
        "samples": {name: getattr(counters(), name) for name in _SAMPLES},
        "scheduled": scheduler.num_steps,
        "groups": [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ],
        "scalers": [scaler.state_dict() for scaler in _scalers(optimizer)],
        "python": random.getstate(),
        "numpy": (kind, torch.from_numpy(numpy.asarray(keys).view(numpy.int32)), *rest),
        "host": torch.get_rng_state(),
        "device": torch.cuda.get_rng_state(),
        "tracked": get_cuda_rng_tracker().get_states(),
    }


def count_the_step(progress: Progress, flops: float, has_updated: bool) -> None:
    """As Megatron's loop will, after collectives that may never end."""
    batch = num_microbatches_calculator.get_current_running_global_batch_size()
    progress["iteration"] += 1
    progress["flops"] += flops
    progress["samples"]["consumed_train_samples"] += batch
    progress["samples"]["skipped_train_samples"] += (
        num_microbatches_calculator.get_current_global_batch_size() - batch
    )
    progress["scheduled"] += batch if has_updated else 0


def restore(progress: Progress, optimizer: Any, scheduler: Any) -> None:
    vars(counters()).update(progress["samples"])
    consumed = progress["samples"]["consumed_train_samples"]
    num_microbatches_calculator.update_num_microbatches(consumed, consistency_check=False)
    for group, saved in zip(optimizer.param_groups, progress["groups"], strict=True):
        # The rest follows the flags.
        group.pop("step", None)
        group.update({key: saved[key] for key in ("step", STATISTICS) if key in saved})
    scheduler.num_steps = progress["scheduled"]
    scheduler.step(increment=0)
    for scaler, saved in zip(_scalers(optimizer), progress["scalers"], strict=True):
        scaler.load_state_dict(copy.copy(saved))
    kind, keys, *rest = progress["numpy"]
    numpy.random.set_state((kind, keys.numpy().view(numpy.uint32), *rest))
    random.setstate(progress["python"])
    torch.set_rng_state(progress["host"])
    torch.cuda.set_rng_state(progress["device"])
    get_cuda_rng_tracker().set_states(dict(progress["tracked"]))


def _scalers(optimizer: Any) -> list[Any]:
    return [member.grad_scaler for member in optimizer.chained_optimizers if member.grad_scaler]

"""Recover from an uncorrectable error of the device's memory, with torch_npu's calls for it.

The order is: stop, locate the damage, resume the collectives, restart. Restarting forgets where the
damage was, and wakes the watchdogs, which would take a communicator that is not resumed for broken.
"""

import torch.distributed as dist

_MEMORY_ERRORS = ("UCE ERROR", "HBM MULTI BIT ECC ERROR")
# What `check_uce_in_memory` answers for a cached block of PyTorch's, and for one in use.
_IN_PYTORCHS_MEMORY = (2, 3)


def is_memory_error(error: BaseException) -> bool:
    """Return whether torch_npu has raised this for an uncorrectable memory error."""
    return isinstance(error, RuntimeError) and any(mark in str(error) for mark in _MEMORY_ERRORS)


def stop_device() -> None:
    """Stop the device, so that whatever waits for it, in any thread, raises."""
    from torch_npu import npu

    if npu.stop_device(npu.current_device()):
        raise RuntimeError("torch_npu could not stop the device.")


def is_damage_in_tensors() -> bool:
    """Whether the bad memory is PyTorch's. What CANN or HCCL kept in theirs cannot be restored."""
    from torch_npu import npu
    from torch_npu.npu import _recovery

    place = npu.check_uce_in_memory(npu.current_device())
    # That call makes every use of the bad block raise. The repair overwrites what it held.
    _recovery.set_npu_tensor_unsafe_check_flag(False)
    return place in _IN_PYTORCHS_MEMORY


def resume_collectives() -> None:
    """Make the process groups usable again. Call this on all ranks, after each has stopped."""
    from torch_npu import distributed

    distributed.reinit_process_group(None, rebuild_link=False)
    dist.distributed_c10d._world.pg_coalesce_state.clear()


def restart_device() -> None:
    """Restart the device. Its bad pages are replaced, and what they held is lost."""
    from torch_npu import npu

    npu.restart_device(npu.current_device())

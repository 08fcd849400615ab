"""Recover from an uncorrectable error of the device's memory, with torch_npu's calls for it."""

import torch.distributed as dist

_MEMORY_ERRORS = ("UCE ERROR", "HBM MULTI BIT ECC ERROR")


def is_memory_error(error: BaseException) -> bool:
    """Return whether torch_npu has raised this for an uncorrectable memory error."""
    return isinstance(error, RuntimeError) and any(mark in str(error) for mark in _MEMORY_ERRORS)


def stop_device() -> None:
    """Stop the device, so that whatever waits for it, in any thread, raises."""
    from torch_npu import npu

    if npu.stop_device(npu.current_device()):
        raise RuntimeError("torch_npu could not stop the device.")


def restart_device() -> None:
    """Restart the device. Its bad pages are replaced, and what they held is lost."""
    from torch_npu import npu

    npu.restart_device(npu.current_device())


def resume_collectives() -> None:
    """Make the process groups usable again. Call this on all ranks, after each has restarted."""
    from torch_npu import distributed

    distributed.reinit_process_group(None, rebuild_link=False)
    dist.distributed_c10d._world.pg_coalesce_state.clear()

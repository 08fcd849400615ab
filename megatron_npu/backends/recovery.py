"""torch_npu's way through an uncorrectable error of the device's memory."""

import torch.distributed as dist

_MEMORY_ERRORS = ("UCE ERROR", "HBM MULTI BIT ECC ERROR")


def is_memory_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(mark in str(error) for mark in _MEMORY_ERRORS)


def stop_device() -> None:
    """Whatever waits for the device, in any thread, then raises."""
    from torch_npu import npu

    if npu.stop_device(npu.current_device()):
        raise RuntimeError("torch_npu could not stop the device.")


def restart_device() -> None:
    """Bad pages are replaced, and what they held is lost."""
    from torch_npu import npu

    npu.restart_device(npu.current_device())


def resume_collectives() -> None:
    """On all ranks, once each has restarted its device."""
    from torch_npu import distributed

    distributed.reinit_process_group(None, rebuild_link=False)
    dist.distributed_c10d._world.pg_coalesce_state.clear()

"""Settings that a job on real NPUs needs, and whose defaults in HCCL and torch_npu do not suit."""

import os
from typing import Any

from megatron_npu.log import notice

_CONNECT_TIMEOUT, _EXEC_TIMEOUT = "HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"
_CONNECT_RANGE = (120, 7200)  # the seconds that HCCL accepts
_ALLOCATOR_VARIABLES = ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_EXPANDABLE = "expandable_segments:True"


def set_defaults(timeout_seconds: int) -> None:
    """Set what the user has not, and say so. Call this before the first collective.

    HCCL ignores a process group's time-out. Its own for connecting is two minutes, which one rank
    that builds a dataset exceeds. Its limit for a collective should end just before the group's,
    because only then does HCCL log which ranks were missing.
    """
    least, most = _CONNECT_RANGE
    defaults = {
        _CONNECT_TIMEOUT: min(max(timeout_seconds, least), most),
        _EXEC_TIMEOUT: max(timeout_seconds * 9 // 10, 1),
    }
    chosen = {name: str(value) for name, value in defaults.items() if name not in os.environ}
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        from torch_npu.npu import memory

        memory._set_allocator_settings(_EXPANDABLE)  # it may have read its variable already
        chosen[_ALLOCATOR_VARIABLES[0]] = _EXPANDABLE
    os.environ.update(chosen)
    if chosen:
        listing = " ".join(f"{name}={value}" for name, value in chosen.items())
        notice(f"Using {listing}. Set these variables yourself to override that.")


def longest_wait(timeout_seconds: float) -> float:
    """Return the seconds after which a rank that waits in a collective is ended."""
    own_limit = os.environ.get(_EXEC_TIMEOUT, "")
    is_limited = own_limit.isdecimal() and int(own_limit) > 0  # 0 means never
    return min(timeout_seconds, int(own_limit)) if is_limited else timeout_seconds


def group_options(name: str, buffer_megabytes: int | None) -> Any:
    """Return HCCL's options for a process group. Its name then shows in HCCL's logs."""
    import torch_npu

    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    size = {"hccl_buffer_size": buffer_megabytes} if buffer_megabytes else {}
    options.hccl_config = {"group_name": name, **size}
    return options

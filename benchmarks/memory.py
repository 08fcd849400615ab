"""How far memory rises during a call."""

import gc
import re
from pathlib import Path

# With this, glibc returns each freed tensor to the system, so resident memory follows the tensors.
EXACT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def growth(function):
    """Call `function`, and return how far memory rose at its peak, in MiB.

    That is the device's memory on an NPU, and elsewhere the process's resident memory.
    """
    import torch

    gc.collect()
    if hasattr(torch, "npu"):
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        function()
        return (torch.npu.max_memory_allocated() - before) / 2**20
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    function()
    return _status("VmHWM") - before

"""The environment under which a command, and every process it starts, sees emulated NPUs."""

import os
from pathlib import Path

from megatron_npu.backends import BACKEND_VARIABLE, EMULATOR_VARIABLE
from megatron_npu.emulator.build import built_emulator

REPORT_VARIABLE = "MEGATRON_NPU_EMULATOR_REPORT"
MEMORY_ERROR_VARIABLE = "MEGATRON_NPU_EMULATOR_MEMORY_ERROR"


def emulator_environment(
    memory: int, report: bool, memory_error: str | None = None
) -> dict[str, str]:
    """Return this process's environment with the emulator in it. Build the emulator if need be.

    Args:
        memory: the bytes of each device.
        report: have each process end by printing its operations, host syncs and peak memory.
        memory_error: "RANK:N" injects an uncorrectable memory error at that rank's Nth collective.
    """
    home = built_emulator()
    cann = home / "cann"
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
    environment |= {
        EMULATOR_VARIABLE: str(home),
        BACKEND_VARIABLE: "npu",
        REPORT_VARIABLE: "1" if report else "",
        MEMORY_ERROR_VARIABLE: memory_error or "",
        "MEGATRON_NPU_EMULATOR_MEMORY": str(memory),
        "ASCEND_HOME_PATH": str(cann),
        "ASCEND_OPP_PATH": str(cann / "opp"),
        # Our kernels run on the calling thread, and would overtake torch_npu's queue.
        "TASK_QUEUE_ENABLE": "0",
    }
    first = {"LD_LIBRARY_PATH": cann / "lib64", "PYTHONPATH": Path(__file__).with_name("site")}
    for variable, folder in first.items():
        others = os.environ.get(variable)
        environment[variable] = f"{folder}{os.pathsep}{others}" if others else str(folder)
    return environment

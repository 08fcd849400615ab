"""The environment under which a command, and every process it starts, sees emulated NPUs."""

import os
from pathlib import Path

from megatron_npu.backends import BACKEND_VARIABLE, EMULATOR_VARIABLE
from megatron_npu.emulator.build import built_emulator

REPORT_VARIABLE = "MEGATRON_NPU_EMULATOR_REPORT"
MEMORY_ERROR_VARIABLE = "MEGATRON_NPU_EMULATOR_MEMORY_ERROR"
# Names the folder in which the processes leave what they find, in the file below.
RACES_VARIABLE, FINDINGS_FILE = "MEGATRON_NPU_EMULATOR_RACES", "findings"
MEMORY_VARIABLE = "MEGATRON_NPU_EMULATOR_MEMORY"
CANN_VARIABLE = "MEGATRON_NPU_EMULATOR_CANN"
CANN_VERSIONS = {"8": "8.5.0", "9": "9.0.0"}


def is_plain_emulator() -> bool:
    """Whether this process runs on the emulator, with none of its options."""
    options = (REPORT_VARIABLE, MEMORY_ERROR_VARIABLE, RACES_VARIABLE)
    is_default = os.environ.get(CANN_VARIABLE) == CANN_VERSIONS["9"]
    return EMULATOR_VARIABLE in os.environ and is_default and not any(map(os.environ.get, options))


def emulator_environment(
    memory: int, report: bool, memory_error: str | None = None, cann_release: str = "9"
) -> dict[str, str]:
    """Return this process's environment with the emulator in it. Build the emulator if need be.

    Args:
        memory: the bytes of each device.
        report: have each process end by printing its operations, host syncs and peak memory.
        memory_error: "RANK:N" injects an uncorrectable memory error at that rank's Nth collective.
        cann_release: a key of CANN_VERSIONS. torch_npu batches sends differently under each.
    """
    home = built_emulator()
    cann = home / "cann"
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
    environment |= {
        EMULATOR_VARIABLE: str(home),
        BACKEND_VARIABLE: "npu",
        REPORT_VARIABLE: "1" if report else "",
        MEMORY_ERROR_VARIABLE: memory_error or "",
        RACES_VARIABLE: "",
        CANN_VARIABLE: CANN_VERSIONS[cann_release],
        MEMORY_VARIABLE: str(memory),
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

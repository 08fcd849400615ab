"""Put our kernels behind a torch_npu that has just been imported."""

import os
import warnings
from pathlib import Path

import torch

from megatron_npu.backends import EMULATOR_VARIABLE
from megatron_npu.emulator import faults, hccl, kernels, report
from megatron_npu.emulator.build import KERNELS
from megatron_npu.emulator.environment import REPORT_VARIABLE


def install() -> None:
    """Register the emulator's kernels, collectives and faults, and its report if asked for."""
    torch.ops.load_library(str(Path(os.environ[EMULATOR_VARIABLE]) / KERNELS))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        torch.ops.npu_emulator.install()
        kernels.install()
        hccl.install()
        faults.install()
    if os.environ.get(REPORT_VARIABLE):
        report.install()

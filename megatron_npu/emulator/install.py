"""Put our kernels behind a torch_npu that has just been imported."""

import os
import warnings
from pathlib import Path

import torch

from megatron_npu.backends import EMULATOR_VARIABLE
from megatron_npu.emulator import hccl, kernels, report
from megatron_npu.emulator.build import KERNELS
from megatron_npu.emulator.environment import RACES_VARIABLE, REPORT_VARIABLE
from megatron_npu.emulator.races import hooks


def install() -> None:
    """Register the emulator's kernels and HCCL, and the report and the race detector if wanted."""
    torch.ops.load_library(str(Path(os.environ[EMULATOR_VARIABLE]) / KERNELS))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        torch.ops.npu_emulator.install()
        kernels.install()
    hccl.install()
    if os.environ.get(RACES_VARIABLE):
        hooks.install()
    if os.environ.get(REPORT_VARIABLE):
        report.install()

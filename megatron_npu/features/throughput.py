"""Add the model FLOPs utilisation (MFU) to the throughput that `--log-throughput` prints."""

import re
from collections.abc import Callable
from typing import Any

import torch

from megatron_npu.backends import Backend
from megatron_npu.backends.chips import peak_tflops
from megatron_npu.log import notice
from megatron_npu.settings import options

_THROUGHPUT = re.compile(r"\(TFLOP/s/GPU\): (\S+) \|")


def print_rank_last(backend: Backend, original: Callable[[Any], None], message: Any) -> None:
    """Print a line of the log, with the MFU after its throughput if it has one."""
    if (found := _THROUGHPUT.search(str(message))) and (peak := _peak(backend)):
        utilisation = float(found[1]) / peak
        message = f"{message[: found.end()]} MFU: {utilisation:.1%} |{message[found.end() :]}"
    original(message)


def _peak(backend: Backend) -> float | None:
    if backend.emulated:
        notice("no MFU is logged: the emulator's throughput says nothing about an NPU's.")
        return None
    args, device = options.parsed_arguments(), torch.cuda.get_device_name()
    known = peak_tflops(device, bf16=args.bf16) if args.bf16 or args.fp16 else None
    if not (peak := options.value(args, "peak_tflops") or known):
        notice(f"no MFU is logged: pass --peak-tflops, the peak of {device} in this precision.")
    return peak

"""Ascend NPUs: torch_npu's `transfer_to_npu`, and the gaps that it leaves."""

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from packaging.version import Version

from megatron_npu.errors import SetupError

GROUPED_BACKWARD = "2.6.0.post3"  # the first torch_npu that has it

_ALTERNATIVES = (
    "Without an NPU, run under `megatron-npu emulate -- COMMAND` or set MEGATRON_NPU_BACKEND=cpu."
)


def install() -> None:
    """Import torch_npu, or say why it cannot be used, and point `torch.cuda` at the NPU."""
    _import_torch_npu()
    # It warns at length, and sets every warning of the process to show only once.
    with warnings.catch_warnings(record=True):
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
    _close_gaps()


def _import_torch_npu() -> None:
    if importlib.util.find_spec("torch_npu") is None:
        raise SetupError(
            "The npu backend needs torch_npu. Install the torch-npu release that matches your "
            "torch and CANN, or set MEGATRON_NPU_BACKEND=cpu."
        )
    try:
        importlib.import_module("torch")
        devices = importlib.import_module("torch_npu").npu.device_count()
    except Exception as error:  # a bad CANN path raises a bare Exception
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SetupError(
            f"torch_npu is installed but does not load: {cause}\n"
            "It needs CANN (source its set_env.sh) and the CPU build of the same torch version. "
            + _ALTERNATIVES
        ) from error
    if devices == 0:
        raise SetupError(
            "torch_npu sees no device. Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES. "
            + _ALTERNATIVES
        )


def _close_gaps() -> None:
    """Supply or correct what Megatron needs and `transfer_to_npu` leaves out."""
    import torch
    from torch_npu import npu

    from megatron_npu.backends import hccl, redirect

    def device_memory_used(device: Any = None) -> int:
        free, total = torch.cuda.mem_get_info(device)
        return total - free

    redirect.assign(
        torch.cuda,
        # torch_npu answers None, which breaks torch.distributed.broadcast.
        get_device_capability=redirect.returning(redirect.CAPABILITY),
        device_memory_used=device_memory_used,
        _lazy_init=lambda: npu._lazy_init(),
        _lazy_call=lambda function, **kwargs: npu._lazy_call(function),
    )
    # torch_npu fills this tuple on first use, and before 26.1 does not pass it on.
    npu._lazy_call(lambda: redirect.assign(torch.cuda, default_generators=npu.default_generators))
    # An earlier torch.compile imports torch.npu.random a second time. The transfer then copies that
    # module's seeders, for which Dynamo has other rules, and every later torch.compile fails.
    seeders = {name: getattr(torch.cuda, name) for name in ("manual_seed", "manual_seed_all")}
    redirect.assign(torch.cuda.random, **seeders)
    redirect.name_tensor_types_cuda("torch.npu.")
    redirect.silence_nvtx()
    redirect.assign(torch, load=_keeping_the_path(torch.load), topk=_always_sorting(torch.topk))
    hccl.add_missing_reductions()


def _keeping_the_path(load: Callable[..., Any]) -> Callable[..., Any]:
    """`transfer_to_npu` rewrites "cuda" in every positional string, file names included."""

    @functools.wraps(load)
    def load_path(
        f: Any, map_location: Any = None, pickle_module: Any = None, **kwargs: Any
    ) -> Any:
        return load(f=f, map_location=map_location, pickle_module=pickle_module, **kwargs)

    return load_path


def _always_sorting(topk: Callable[..., Any]) -> Callable[..., Any]:
    """Ascend lists `sorted=False`, which Megatron's routers pass, as unsupported."""

    @functools.wraps(topk)
    def sorted_topk(input: Any, *args: Any, **kwargs: Any) -> Any:
        if input.device.type == "npu":
            kwargs.pop("sorted", None)
            args = args[:3]  # k, dim and largest
        return topk(input, *args, **kwargs)

    return sorted_topk


@contextlib.contextmanager
def surviving_refusals() -> Iterator[None]:
    """Have CANN's refusal of a call inside the block raise there, and leave the device usable.

    With TASK_QUEUE_ENABLE=2 CANN checks each call on the queue's thread, which a refusal stops for
    good. A `SyncLaunchStream` bypasses the queue.
    """
    if os.environ.get("TASK_QUEUE_ENABLE") != "2":
        yield
        return
    npu = importlib.import_module("torch_npu").npu
    npu.synchronize()
    with npu.stream(npu.SyncLaunchStream()):
        yield
    npu.synchronize()


def cann_version() -> str:
    """Return the version of CANN, or an empty string if CANN does not say."""
    return importlib.import_module("torch_npu.npu.utils").get_cann_version()


def has_cann(release: str) -> bool:
    """Whether CANN is of this release, such as "8.5", or a later one. False if it does not say."""
    found = re.match(r"\d+\.\d+", cann_version())
    return found is not None and Version(found[0]) >= Version(release)


@functools.cache
def splits_inner_dimension() -> bool:
    """Whether the grouped GEMM can group along its inner dimension, as the backward pass needs.

    torch_npu has shaped that result rightly since Ascend's release 7.2.0.
    """
    return Version(importlib.import_module("torch_npu").__version__) >= Version(GROUPED_BACKWARD)

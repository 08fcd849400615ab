"""The CPU: "cuda" means host memory and the default generator, and "nccl" means gloo."""

import collections
import functools
import logging
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import torch._dynamo
import torch.distributed as dist
import torch.jit._builtins
import torch.utils._device

from megatron_npu.backends import redirect
from megatron_npu.backends.gloo import add_averages, add_uneven_gathers
from megatron_npu.backends.redirect import assign, returning

CPU = torch.device("cpu")
_FACTORIES = (
    "arange",
    "as_tensor",
    "empty",
    "empty_like",
    "empty_strided",
    "eye",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "tensor",
    "zeros",
    "zeros_like",
)
_TENSOR_FACTORIES = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")
_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Double", "Float", "Half", "Int", "Long")
_MEMORY_GAUGES = (
    "device_memory_used",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
)


def install() -> None:
    """Point `torch.cuda`, and every request for a CUDA device or for NCCL, at the CPU."""
    # These tables hold torch's functions by identity, and are filled on first use.
    torch.utils._device._device_constructors()
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    _redirect_tensors()
    _redirect_devices()
    _redirect_streams()
    _redirect_random_numbers()
    _redirect_process_groups()
    redirect.name_tensor_types_cuda("torch.")
    redirect.silence_nvtx()


def _is_cuda(device: object) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int


def _on_cpu(function: Callable[..., Any], device_position: int | None = None) -> Any:
    """Wrap a function so that a CUDA device, by keyword or at `device_position`, means the CPU."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = CPU
        if (
            device_position is not None
            and device_position < len(args)
            and _is_cuda(args[device_position])
        ):
            args = (*args[:device_position], CPU, *args[device_position + 1 :])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return call


def _redirect_tensors() -> None:
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
        # TorchScript must still take it for the operator.
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
    for name in _TENSOR_FACTORIES:
        setattr(torch.Tensor, name, _on_cpu(getattr(torch.Tensor, name)))
    for name in _TENSOR_TYPES:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    assign(
        torch.Tensor,
        to=_on_cpu(torch.Tensor.to, device_position=1),
        cuda=lambda self, *args, **kwargs: self.cpu(),
        pin_memory=lambda self, *args, **kwargs: self,
    )
    assign(
        torch.nn.Module,
        to=_on_cpu(torch.nn.Module.to, device_position=1),
        to_empty=_on_cpu(torch.nn.Module.to_empty),
    )


def _redirect_devices() -> None:
    properties = SimpleNamespace(
        name="CPU",
        major=redirect.CAPABILITY[0],
        minor=redirect.CAPABILITY[1],
        total_memory=psutil.virtual_memory().total,
    )
    assign(
        torch.cuda,
        # Other libraries, torch among them, must not go looking for a GPU.
        is_available=lambda: redirect.caller_is_megatron(),
        device_count=lambda: _local_ranks() if redirect.caller_is_megatron() else 0,
        current_device=returning(0),
        device=_Scope,
        set_device=returning(None),
        empty_cache=returning(None),
        get_device_name=returning(properties.name),
        get_device_properties=returning(properties),
        get_device_capability=returning(redirect.CAPABILITY),
        # There is no device memory.
        memory_stats=lambda device=None: collections.defaultdict(int),
        reset_peak_memory_stats=returning(None),
        **{name: returning(0) for name in _MEMORY_GAUGES},
    )


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class _Scope:
    """Selecting a device or a stream changes nothing on the CPU."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


class _Event:
    """The CPU runs in order, so an event has happened as soon as it is recorded."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end._time - self._time) * 1000

    query = returning(True)
    wait = synchronize = returning(None)


class _Stream(_Scope):
    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    query = returning(True)
    wait_event = wait_stream = synchronize = returning(None)


def _redirect_streams() -> None:
    stream = _Stream()
    assign(
        torch.cuda,
        Event=_Event,
        Stream=_Stream,
        stream=lambda stream: _Scope(),
        current_stream=returning(stream),
        default_stream=returning(stream),
        set_stream=returning(None),
        synchronize=returning(None),
        is_current_stream_capturing=returning(False),
    )
    assign(torch.Tensor, record_stream=returning(None))


def _redirect_random_numbers() -> None:
    generator = torch.default_generator
    for module in (torch.cuda, torch.cuda.random):
        assign(
            module,
            get_rng_state=lambda device=None: generator.get_state(),
            set_rng_state=lambda new_state, device=None: generator.set_state(new_state),
            manual_seed=lambda seed: generator.manual_seed(seed),
            initial_seed=lambda: generator.initial_seed(),
        )
    assign(torch.cuda, default_generators=(generator,) * _local_ranks())
    # The host and the "device" share this generator, so the change is no mistake.
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: not str(record.msg).startswith("CPU RNG state changed")
    )


def _redirect_process_groups() -> None:
    def over_gloo(function: Callable[..., Any], backend_position: int) -> Callable[..., Any]:
        def gloo(backend: Any) -> Any:
            return "gloo" if "nccl" in str(backend) or "hccl" in str(backend) else backend

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            args = tuple(gloo(a) if i == backend_position else a for i, a in enumerate(args))
            if "backend" in kwargs:
                kwargs["backend"] = gloo(kwargs["backend"])
            kwargs.pop("device_id", None)
            return function(*args, **kwargs)

        return call

    assign(
        dist,
        init_process_group=over_gloo(dist.init_process_group, backend_position=0),
        new_group=over_gloo(dist.new_group, backend_position=2),
    )
    add_uneven_gathers()
    if torch.__version__ < "2.8":
        assign(torch.cpu.Stream, record_event=lambda self: torch.cpu.Event())  # for hybrid FSDP2
        add_averages()

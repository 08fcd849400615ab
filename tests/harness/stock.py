"""Stock Megatron on the CPU: the oracle. Only the device is redirected.

Every layer, optimizer and schedule stays Megatron's own. This changes torch crudely and for good,
so it gets a process of its own.
"""

import contextlib
import enum
import functools
import importlib
import inspect
import sys
import typing
import warnings
from unittest import mock

import torch
import torch._dynamo
import torch.distributed.checkpoint.filesystem as filesystem
import torch.distributed.fsdp
import typing_extensions


def _is_cuda(device):
    return type(device) is int or (isinstance(device, str | torch.device) and "cuda" in str(device))


def _on_cpu(function, device_is_first=False):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if device_is_first and len(args) > 1 and _is_cuda(args[1]):
            args = (args[0], "cpu", *args[2:])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return call


class _Inert(contextlib.nullcontext):
    def __init__(self, *args, **kwargs):
        super().__init__()

    def __getattr__(self, name):
        return _Inert


def _redirect_device():
    for name in ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda t, *a: type_of(t, *a) if a else f"torch.cuda.{type_of(t)[6:]}"
    torch.Tensor.to = _on_cpu(torch.Tensor.to, device_is_first=True)
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    cuda = torch.cuda
    cuda.current_device = lambda: 0
    cuda.is_current_stream_capturing = lambda: False
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = cuda.stream = _Inert
    cuda.set_device = cuda.synchronize = cuda.empty_cache = _Inert
    cuda.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    cuda.manual_seed = torch.default_generator.manual_seed


def _supply_python_312():
    typing.override, typing.Self = typing_extensions.override, typing_extensions.Self
    typing.NamedTuple = typing_extensions.NamedTuple
    warn = warnings.warn
    warnings.warn = lambda *args, skip_file_prefixes=(), **kwargs: warn(*args, **kwargs)
    enum.Enum.__reduce_ex__ = lambda member, protocol: (type(member), (member.value,))


def import_megatron():
    _redirect_device()
    _supply_python_312()
    try:
        importlib.import_module("megatron.core")
    except ModuleNotFoundError as error:  # 0.18 and later define triton kernels on import
        assert error.name == "triton"
        for name in [name for name in sys.modules if name.startswith("megatron")]:
            del sys.modules[name]
        sys.modules["triton"] = sys.modules["triton.language"] = mock.MagicMock(__version__="3.0")
        importlib.import_module("megatron.core")
        del sys.modules["triton"], sys.modules["triton.language"]


def _redirect_random_states():
    random = sys.modules["megatron.core.tensor_parallel.random"]
    random._get_cuda_rng_state = torch.cuda.get_rng_state
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)


def _let_old_releases_save():
    """Megatron 0.12 calls a private function of torch's that has since gained a parameter."""
    writer = sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async")
    needs_it = "serialization_format" in inspect.signature(filesystem._write_item).parameters
    if needs_it and writer is not None and "serialization_format" not in inspect.getsource(writer):
        kind = filesystem.SerializationFormat.TORCH_SAVE
        writer._write_item = functools.partial(filesystem._write_item, serialization_format=kind)


def _let_the_router_run():
    """0.13 to 0.16 read a name that only Transformer Engine would define."""
    vars(sys.modules["megatron.core.transformer.moe.moe_utils"]).setdefault("te_general_gemm", None)


def install():
    torch.compile = lambda function=None, **kwargs: function or (lambda later: later)
    import_megatron()
    importlib.import_module("tests.harness.workload")
    _redirect_random_states()
    _let_old_releases_save()
    _let_the_router_run()

"""Register the reference kernels. They are written for host tensors and named as the operators."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# These only read or set a tensor's description, so torch_npu's own kernels work.
_NEED_NO_CANN = ("get_npu_format", "get_storage_size", "npu_change_data_ptr", "_npu_storage_resize")

_kernels: dict[str, Callable[..., Any]] = {}
_library = torch.library.Library("npu", "IMPL")


class _LimitError(Exception):
    pass


def kernel(function: Function) -> Function:
    _kernels[function.__name__] = function
    return function


def require(is_met: object, argument: str, limit: str) -> None:
    if not is_met:
        raise _LimitError(f"'{argument}' must {limit}")


def require_float(argument: str, tensor: Tensor) -> None:
    require(tensor.dtype in FLOATS, argument, f"be fp16, bf16 or fp32, not {tensor.dtype}")


def require_like(argument: str, tensor: Tensor, model: Tensor) -> None:
    same = tensor.dtype == model.dtype and tensor.shape == model.shape
    require(same, argument, f"be {model.dtype} of shape {tuple(model.shape)}")


def host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same bytes."""
    return torch.ops.npu_emulator.host(tensor.detach())


def install() -> None:
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, overload = full_name.partition("::")
        name = overload.partition(".")[0]
        if namespace != "npu" or name in _NEED_NO_CANN:
            continue
        if overload in _kernels:
            _library.impl(overload, functools.partial(_run, name), "PrivateUse1")
        elif torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "PrivateUse1"):
            _library.impl(overload, functools.partial(_refuse, full_name), "PrivateUse1")


def _run(name: str, *args: Any, **kwargs: Any) -> Any:
    schema = getattr(torch.ops.npu, name).default._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    device = next(value.device for value in given.values() if getattr(value, "is_npu", False))
    try:
        for argument, value in given.items():
            if isinstance(value, Tensor):
                require(value.device == device, argument, f"be on {device}, not on {value.device}")
        results = _kernels[name](**tree_map_only(Tensor, host, given))
    except _LimitError as error:
        raise RuntimeError(f"npu::{name}: {error}.") from None
    return tree_map_only(Tensor, lambda result: result.contiguous().to(device), results)


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"The emulator has no reference kernel for {name}.")

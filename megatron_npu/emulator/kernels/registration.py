"""Register the reference kernels. They are written for host tensors and named as the operators."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# These only read or set a tensor's description, so torch_npu's own kernels work.
NEED_NO_CANN = ("get_npu_format", "get_storage_size", "npu_change_data_ptr", "_npu_storage_resize")

_kernels: dict[str, Callable[..., Any]] = {}
_library = torch.library.Library("npu", "IMPL")
_parameters_of = functools.cache(inspect.getfullargspec)


class _LimitError(Exception):
    pass


def kernel(function: Function) -> Function:
    """Mark a function as the reference kernel of the `npu::` operator that has its name."""
    _kernels[function.__name__] = function
    return function


def require(is_met: object, argument: str, limit: str) -> None:
    """Refuse the call unless `is_met`. The message reads "'argument' must <limit>"."""
    if not is_met:
        raise _LimitError(f"'{argument}' must {limit}")


def require_float(argument: str, tensor: Tensor) -> None:
    """Refuse a tensor that is not fp16, bf16 or fp32."""
    require(tensor.dtype in FLOATS, argument, f"be fp16, bf16 or fp32, not {tensor.dtype}")


def require_like(argument: str, tensor: Tensor, model: Tensor) -> None:
    """Refuse a tensor whose dtype or shape differs from that of `model`."""
    same = tensor.dtype == model.dtype and tensor.shape == model.shape
    require(same, argument, f"be {model.dtype} of shape {tuple(model.shape)}")


def host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over the same bytes as a device's tensor."""
    return tensor if tensor.is_meta else torch.ops.npu_emulator.host(tensor.detach())


def install() -> None:
    """Give each `npu::` operator its reference kernel, or else one that says there is none."""
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, overload = full_name.partition("::")
        name = overload.partition(".")[0]
        if namespace != "npu" or name in NEED_NO_CANN:
            continue
        if overload in _kernels:
            _library.impl(overload, functools.partial(_run, name), "PrivateUse1")
        elif torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "PrivateUse1"):
            _library.impl(overload, functools.partial(_refuse, full_name), "PrivateUse1")


def named_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a call by the names that the operator's schema gives them."""
    return {**dict(zip(_defaults_of(op), args, strict=False)), **kwargs}


@functools.cache
def _defaults_of(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


@contextmanager
def naming_the_operator(op: OpOverload) -> Iterator[None]:
    """Turn a limit that is broken inside the block into a RuntimeError that names `op`."""
    try:
        yield
    except _LimitError as error:
        raise RuntimeError(f"{op._schema.name}: {error}.") from None


def _run(name: str, *args: Any, **kwargs: Any) -> Any:
    op = getattr(torch.ops.npu, name).default
    given = named_arguments(op, args, kwargs)
    with naming_the_operator(op), torch.no_grad():
        device = _device_of(given)
        taken = _taken_by(_kernels[name], op, given)
        operands = {argument: _map_tensors(_operand, value) for argument, value in taken.items()}
        results = _kernels[name](**operands)
        # An operand that is returned as it is takes no new memory.
        passed_on = {id(operands[n]): value for n, value in taken.items() if torch.is_tensor(value)}

        def to_device(result: Tensor) -> Tensor:
            if id(result) in passed_on:
                operand = passed_on[id(result)]
                return operand if op._schema.is_mutable else operand.detach()
            return result.detach().contiguous().to(device)

        return _map_tensors(to_device, results)


def _device_of(given: dict[str, Any]) -> torch.device:
    """Return the NPU of a call, and refuse an operand that is elsewhere."""
    places = [
        (argument, item.device)
        for argument, value in given.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if isinstance(item, Tensor)
    ]
    device = next(place for _, place in places if place.type == "npu")
    for argument, place in places:
        if place != device:
            raise _LimitError(f"'{argument}' must be on {device}, not on {place}")
    return device


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Replace each tensor of an argument or a result. pytree takes longer than most kernels."""
    if isinstance(value, list):
        return [_map_tensors(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def run_on_shapes(op: OpOverload, given: dict[str, Any]) -> Any:
    """Check a call on meta tensors against its kernel's limits, and return its meta results.

    A limit on values holds only for the operands that are given as host tensors.
    """
    name = op._schema.name.partition("::")[2]
    if name not in _kernels or op._schema.overload_name:
        _refuse(op.name())
    with naming_the_operator(op), torch.no_grad(), torch.device("meta"):
        results = _kernels[name](**_taken_by(_kernels[name], op, given))
        return _map_tensors(Tensor.contiguous, results)


def _taken_by(
    function: Callable[..., Any], op: OpOverload, given: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments that a kernel names. Any other one must be at its default."""
    spec = _parameters_of(function)
    unnamed = set() if spec.varkw else given.keys() - spec.args
    for name, default in _defaults_of(op).items():
        if name in unnamed:
            require((given[name] == default) is True, name, f"be {default!r}")
    return {name: value for name, value in given.items() if name not in unnamed}


def _operand(tensor: Tensor) -> Tensor:
    return host(tensor).requires_grad_(tensor.requires_grad)  # some limits depend on that


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"The emulator has no reference kernel for {name}.")

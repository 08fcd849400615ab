"""Where torch_npu's aten kernels refuse more than the CPU's, or silently compute another thing."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from megatron_npu.emulator.kernels.registration import (
    FLOATS,
    host,
    named_arguments,
    naming_the_operator,
    require,
)

Run = Callable[..., Any]  # the CPU's kernel on the same arguments, but for those that it is given

_overrides: dict[str, Callable[..., Any]] = {}
_library = torch.library.Library("aten", "IMPL")


def _override(*names: str) -> Callable[[Callable[..., Any]], None]:
    return lambda function: _overrides.update(dict.fromkeys(names, function))


@_override("gelu", "gelu_", "gelu_backward")
def _gelu(run: Run, **arguments: Any) -> Any:
    is_compatible = os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"
    return run() if is_compatible else run(approximate="tanh")


@_override("native_layer_norm", "native_layer_norm_backward")
def _layer_norm(run: Run, **arguments: Any) -> tuple[Any, ...]:
    """Statistics and sums are in fp32, where the CPU's are in the input's dtype."""
    x, is_forward = arguments["input"], "grad_out" not in arguments
    require(x.dtype in FLOATS, "input", "be fp16, bf16 or fp32")
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            require(value.device == x.device, name, f"be on {x.device}, not on {value.device}")
    aten = torch.ops.aten
    op = aten.native_layer_norm if is_forward else aten.native_layer_norm_backward
    results = op(**tree_map_only(Tensor, lambda tensor: host(tensor).float(), arguments))
    like = [x, None, None] if is_forward else [x, arguments["weight"], arguments["bias"]]
    return tuple(
        result if result is None else result.to(x.device, (result if to is None else to).dtype)
        for result, to in zip(results, like, strict=True)
    )


@_override("sort", "argsort", "argmax", "topk")
def _ordering(run: Run, self: Tensor, sorted: bool = True, **arguments: Any) -> Any:
    require(self.dtype != torch.bool, "self", "not be bool")
    require(sorted, "sorted", "be True")
    return run()


@_override("histc")
def _histc(run: Run, self: Tensor, **arguments: Any) -> Any:
    require(self.dtype in (torch.float16, torch.float32), "self", "be fp16 or fp32")
    return run()


@_override("repeat_interleave")
def _repeat_interleave(run: Run, repeats: Any, **arguments: Any) -> Any:
    result = run()
    is_small = not isinstance(repeats, Tensor) or result.numel() < 2**22
    require(is_small, "repeats", "give fewer than 2**22 elements when it is a tensor")
    return result


@_override("_fused_adam_")
def _fused_adam(run: Run, **arguments: Any) -> None:
    raise NotImplementedError("aten::_fused_adam_ is not documented for NPUs; use _fused_adamw_.")


@_override("_fused_adamw_")
def _fused_adamw(
    run: Run,
    self: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **ignored: Any,  # grad_scale and found_inf, as on the device
) -> None:
    require(not isinstance(lr, Tensor), "lr", "be a number")
    require(not amsgrad, "amsgrad", "be False in the emulator")
    for *tensors, step in zip(self, grads, exp_avgs, exp_avg_sqs, state_steps, strict=True):
        _check_adam_state(step, *tensors)
        if step.is_meta:
            continue
        (p, g, m, v), t = (host(tensor).float() for tensor in tensors), host(step).item()
        m = beta1 * m + (1 - beta1) * (-g if maximize else g)
        v = beta2 * v + (1 - beta2) * g * g
        p = p - lr * (weight_decay * p + m / (1 - beta1**t) / ((v / (1 - beta2**t)) ** 0.5 + eps))
        for tensor, value in zip((tensors[0], *tensors[2:]), (p, m, v), strict=True):
            host(tensor).copy_(value)


def _check_adam_state(step: Tensor, param: Tensor, grad: Tensor, m: Tensor, v: Tensor) -> None:
    require(param.dtype in FLOATS, "self", "be fp16, bf16 or fp32")
    for name, tensor in (("grads", grad), ("exp_avgs", m), ("exp_avg_sqs", v)):
        same = all(getattr(tensor, a) == getattr(param, a) for a in ("shape", "dtype", "device"))
        require(same, name, "have the parameters' shapes, dtype and device")
    is_count = step.numel() == 1 and step.dtype in (torch.int64, torch.float32)
    require(
        is_count and step.device == param.device,
        "state_steps",
        "be int64 or fp32 tensors of one element, on the device",
    )


def _on_the_host(op: OpOverload, x: Tensor, *args: Any) -> Any:
    results = op(host(x), *tree_map_only(Tensor, host, args))
    return tree_map_only(Tensor, lambda result: result.to(x.device), results)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Any:
    op = torch.ops.aten.convolution_backward.default
    return _on_the_host(op, grad, x, weight, [grad.shape[1]], *settings)


def install() -> None:
    """Put each override in front of its operator's kernel for the device."""
    # PyTorch's own convolution hands an unknown device's tensors to these two.
    convolution = functools.partial(_on_the_host, torch.ops.aten.convolution.default)
    _library.impl("convolution_overrideable", convolution, "PrivateUse1")
    _library.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    for name, function in _overrides.items():
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            # The other overloads are written in terms of these.
            if op.name() in _dispatched() and _has_npu_kernel(op):
                kernel = torch.library.get_kernel(op, "PrivateUse1")
                call = functools.partial(_call, function, op, kernel)
                _library.impl(op, call, "PrivateUse1", with_keyset=True)


def run_on_shapes(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Check a call on meta tensors against an NPU's limits, and return its meta results."""
    function = _overrides.get(op._schema.name.partition("::")[2])
    if function is None:
        return op(*args, **kwargs)
    with naming_the_operator(op):
        given = named_arguments(op, args, kwargs)
        return function(lambda **changes: op(*args, **kwargs | changes), **given)


@functools.cache
def _dispatched() -> frozenset[str]:
    return frozenset(torch._C._dispatch_get_all_op_names())  # others are TorchScript's


def _has_npu_kernel(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.PrivateUse1) or "adam" in op.name()


def _call(function: Any, op: Any, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    def run(**changes: Any) -> Any:
        return kernel.call_boxed(keys, *args, **kwargs | changes)

    with naming_the_operator(op):
        return function(run, **named_arguments(op, args, kwargs))

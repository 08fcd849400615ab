"""Compare a function on the device with a formula in fp64 on the host, gradients included."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from megatron_npu.diagnostics.doctor.findings import WrongResultError

# On the largest error, relative to the largest expected value: a few roundings of each type.
LIMITS = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def error_of(what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """Return the relative error of `actual`, or raise if it is beyond the limit of `dtype`."""
    actual = actual.detach().cpu().double()
    if actual.shape != expected.shape:
        raise WrongResultError(
            f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
        )
    error = ((actual - expected).abs().max() / expected.abs().max()).item()
    if not error <= LIMITS[dtype]:  # NaN too
        raise WrongResultError(
            f"{what} in {NAMES[dtype]} is off by {error:.1e}; the limit is {LIMITS[dtype]:.0e}"
        )
    return error


def compare(
    function: Callable[..., Tensor], formula: Callable[..., Tensor], *inputs: Tensor
) -> float:
    """Return the largest error among the result of `function` and its inputs' gradients."""
    on_device = [x.detach().cuda().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    dtype, actual, expected = inputs[0].dtype, function(*on_device), formula(*exact)
    errors = [error_of("the result", actual, expected, dtype)]
    upstream = torch.randn(expected.shape).to(dtype)
    grads = torch.autograd.grad(actual, on_device, upstream.cuda())
    wanted = torch.autograd.grad(expected, exact, upstream.double())
    for index, pair in enumerate(zip(grads, wanted, strict=True)):
        errors.append(error_of(f"the gradient of input {index + 1}", *pair, dtype))
    return max(errors)


def in_each_dtype(
    errors: Callable[[torch.dtype], Iterable[float]], dtypes: Iterable[torch.dtype] = LIMITS
) -> str:
    """Run a check in each dtype, and return a line with its largest error in each."""
    torch.manual_seed(0)
    return "error " + ", ".join(f"{max(errors(dtype)):.0e} in {NAMES[dtype]}" for dtype in dtypes)

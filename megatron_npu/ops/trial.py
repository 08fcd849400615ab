"""Try a newer kernel once against the plain form, before a job relies on it.

torch_npu may have an operator that the installed CANN lacks, which only a call shows. And Ascend's
own tests skip some of these operators.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from megatron_npu.backends import npu
from megatron_npu.ops import usage
from megatron_npu.ops.recomputed import saving_in_place
from megatron_npu.ops.registry import OPERATOR_OF_KERNEL

_TOLERANCE = 3e-2  # a few roundings of bf16, relative to the largest expected value
_CAUSE_SHOWN = 200  # characters

# Makes a device's tensor of a shape, in 16 bits. Its values are random, and the same in every run.
Draw = Callable[..., Tensor]
# Yields pairs of a kernel's result and the expected one.
Check = Callable[[Draw], Iterable[tuple[Tensor, Tensor]]]


class Trial:
    """One use of a kernel, which is trusted once it has passed its check.

    `use` says in words what is tried, and `instead` what runs if it fails.
    """

    def __init__(self, kernel: str, use: str, instead: str, check: Check) -> None:
        self.kernel, self.use = kernel, use
        self._instead, self._check = instead, check
        self._failure: str | None = None
        self._has_run = False
        TRIALS.append(self)

    def passes(self, device: torch.device) -> bool:
        """Return whether the kernel may be used on this device, and record the choice."""
        if device.type != "npu":
            return False
        if not self._has_run:
            self._failure, self._has_run = self._run(device), True
        operator = OPERATOR_OF_KERNEL[self.kernel]
        if self._failure:
            usage.fell_back(operator, f"{self.use} {self._failure}", self._instead)
        else:
            usage.ran(operator, self.kernel)
        return not self._failure

    def forget(self) -> None:
        """Have the next use run the check again."""
        self._has_run = False

    def _run(self, device: torch.device) -> str | None:
        """Return why the kernel cannot be used. The job's generators and tracers see nothing."""
        with (
            _disable_current_modes(),
            torch.no_grad(),
            saving_in_place(),
            torch.autocast("npu", enabled=False),
            npu.surviving_refusals(),
        ):
            try:
                is_right = all(
                    _agree(*pair)
                    for dtype in (torch.bfloat16, torch.float16)
                    for pair in self._check(_drawing(device, dtype))
                )
            except torch.OutOfMemoryError:
                raise
            except (AttributeError, RuntimeError) as error:  # torch_npu lacks it, or CANN does
                cause = str(error).strip().partition("\n")[0][:_CAUSE_SHOWN]
                return f"needs a newer torch_npu or CANN ({cause})"
        return None if is_right else "has given a wrong result in its trial"


TRIALS: list[Trial] = []


def _drawing(device: torch.device, dtype: torch.dtype) -> Draw:
    generator = torch.Generator(device="cpu").manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(device, dtype)


def _agree(actual: Tensor, expected: Tensor) -> bool:
    actual, expected = actual.cpu().float(), expected.cpu().float()
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())

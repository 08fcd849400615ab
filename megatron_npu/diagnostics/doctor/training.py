"""Check a few training steps on the fused operators against the same steps in plain ones."""

import itertools
from typing import Any

import torch

from megatron_npu.diagnostics import small_gpt
from megatron_npu.diagnostics.doctor.findings import WrongResultError
from megatron_npu.diagnostics.doctor.team import COLLECTIVE_TIMEOUT

STEPS = 5
_LIMITS = {"fp32": 2e-3, "bf16": 5e-2}  # on each step's loss


def _losses(**settings: Any) -> list[float]:
    generator = torch.Generator().manual_seed(0)
    batch = torch.randint(64, (2, small_gpt.LENGTH + 1), generator=generator)
    # On the host the weights are drawn in fp32, so that every dtype starts from the same ones.
    model = small_gpt.build_model(use_cpu_initialization=True, **settings)
    return list(small_gpt.fit(model, itertools.repeat(batch), STEPS, warmup_steps=STEPS))


def check(disabled: list[str]) -> str:
    """Train without the `disabled` operators, and raise unless the losses follow the plain ones."""
    with small_gpt.model_parallel(distributed_timeout_minutes=COLLECTIVE_TIMEOUT.seconds // 60):
        plain = _losses(optimization_level=0)
        fused = {name: _losses(bf16=name == "bf16", disable_ops=disabled) for name in _LIMITS}
    if not plain[-1] < plain[0] - 0.2:
        raise WrongResultError(f"in plain operators the loss does not fall: {plain}")
    for name, losses in fused.items():
        if not all(abs(a - b) <= _LIMITS[name] for a, b in zip(losses, plain, strict=True)):
            raise WrongResultError(f"the fused losses in {name} are {losses}, the plain {plain}")
    without = f", without {', '.join(disabled)}" if disabled else ""
    return (
        f"the loss falls from {plain[0]:.2f} to {plain[-1]:.2f} in {STEPS} steps; fused fp32 and "
        f"bf16 follow plain operators{without}"
    )

"""A second parallel layout for Megatron 0.12 and 0.13, whose layers use global groups."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn


class GlobalGroups:
    """The globals of `parallel_state` for another layout, which can take the place of the run's."""

    def __init__(self, tp: int, cp: int) -> None:
        names = [name for name in vars(parallel_state) if re.fullmatch("_[A-Z][A-Z_]+", name)]
        self._values: dict[str, Any] = dict.fromkeys(names)
        with self.in_force():
            parallel_state.initialize_model_parallel(tp, context_parallel_size=cp)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        state = vars(parallel_state)
        outer = {name: state[name] for name in self._values}
        state.update(self._values)
        try:
            yield
        finally:
            self._values = {name: state[name] for name in self._values}
            state.update(outer)

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        """Run a module under this layout, in the backward pass too."""
        trained = next((param for param in module.parameters() if param.requires_grad), None)
        if torch.is_grad_enabled() and (x.requires_grad or trained is not None):
            return _UnderLayout.apply(self, module, x, torch.empty(0, requires_grad=True))
        with self.in_force():
            return module(x)


class _UnderLayout(torch.autograd.Function):
    """Keeps a module's graph apart, so that its whole backward pass is one call of ours.

    The last input needs a gradient, so that autograd comes here even if `x` needs none.
    """

    @staticmethod
    def forward(ctx: Any, groups: GlobalGroups, module: nn.Module, x: Tensor, _: Tensor) -> Tensor:
        ctx.groups, ctx.x = groups, x.detach().requires_grad_(x.requires_grad)
        with torch.enable_grad(), groups.in_force():
            ctx.y = module(ctx.x)
        return ctx.y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor | None, None]:
        with ctx.groups.in_force():
            ctx.y.backward(grad)
        return None, None, ctx.x.grad, None

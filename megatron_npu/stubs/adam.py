"""Adam with the constructor and the saved state of Transformer Engine's FusedAdam."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from megatron_npu.errors import UnsupportedError
from megatron_npu.ops import flat
from megatron_npu.ops.adamw import adamw_

# Set on the fp32 copies of 16-bit weights. Only the optimizer holds them, so it may move them.
MAIN_COPY = "is_main_copy"
_MOMENTS = ("exp_avg", "exp_avg_sq")


class FusedAdam(torch.optim.Optimizer):
    """AdamW, or Adam with L2 decay, on our fused operator.

    As in Transformer Engine, `step` is one integer per parameter group. Megatron's checkpoints rely
    on that.
    """

    use_fused_kernel = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        **te_features: Any,
    ) -> None:
        asked_for = [name for name, value in te_features.items() if value]
        if not bias_correction:
            asked_for.append("bias_correction=False")
        if asked_for:
            raise UnsupportedError(
                f"Our Adam lacks Transformer Engine's {', '.join(asked_for)}. Turn off "
                "use_precision_aware_optimizer and optimizer_cuda_graph."
            )
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "bias_correction": True})
        self.adam_w_mode = adam_w_mode

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, in batches of one device and dtype."""
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            # Empty groups count too, so that every rank saves the same number.
            group["step"] = int(group.get("step", 0)) + 1
            batches = defaultdict(list)
            for param in group["params"]:
                if param.grad is not None:
                    batches[param.device, param.dtype].append(param)
            for params in batches.values():
                self._update(params, group)
        return loss

    def create_state(self, params: Iterable[Tensor]) -> None:
        """Give those of `params` that have no moments yet moments of zero."""
        for param in params:
            if not self.state[param]:
                self.state[param] = {name: torch.zeros_like(param) for name in _MOMENTS}

    def _update(self, params: list[Tensor], group: dict[str, Any]) -> None:
        self.create_state(params)
        params = [param for param in params if flat.local(param).numel()]
        if not params:
            return
        grads = [flat.local(param.grad) for param in params if param.grad is not None]
        moments = [[flat.local(self.state[p][name]) for p in params] for name in _MOMENTS]
        params = [flat.local(param) for param in params]
        weight_decay = group["weight_decay"]
        if weight_decay and not self.adam_w_mode:
            grads, weight_decay = list(torch._foreach_add(grads, params, alpha=weight_decay)), 0.0
        params, grads, exp_avgs, exp_avg_sqs = self._operands(params, grads, *moments)
        adamw_(
            params,
            grads,
            exp_avgs,
            exp_avg_sqs,
            step=group["step"],
            lr=float(group["lr"]),
            betas=group["betas"],
            eps=group["eps"],
            weight_decay=weight_decay,
            fused=self.use_fused_kernel,
        )

    def _operands(self, *operands: list[Tensor]) -> tuple[list[Tensor], ...]:
        """Join the small ones among the parameters, the gradients and each of the two moments.

        An NPU launches a kernel per tensor, so fewer and larger tensors are faster.
        """
        params = operands[0]
        if not (self.use_fused_kernel and params[0].device.type == "npu"):
            return operands
        batches = list(flat.batches(params, [MAIN_COPY in vars(param) for param in params]))
        # Gradients are only read, so a copy will do. The others are updated in place.
        joins = (flat.pooled, flat.joined, flat.pooled, flat.pooled)
        joined = []
        for join, tensors in zip(joins, operands, strict=True):
            members = [[tensors[index] for index in batch] for batch in batches]
            joined.append([join(batch) if len(batch) > 1 else batch[0] for batch in members])
        return tuple(joined)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state that this class, Transformer Engine or `torch.optim.AdamW` saved."""
        super().load_state_dict(state_dict)
        # torch.optim.AdamW, upstream Megatron's fallback, keeps the step with each parameter.
        steps = [state.pop("step") for state in self.state.values() if "step" in state]
        if steps:
            for group in self.param_groups:
                group["step"] = int(steps[0])

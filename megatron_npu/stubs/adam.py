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
MOMENTS = ("exp_avg", "exp_avg_sq")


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
                "optimizer_cuda_graph, and have get_megatron_optimizer build the optimizer."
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
                self.state[param] = {name: torch.zeros_like(param) for name in MOMENTS}

    def _update(self, params: list[Tensor], group: dict[str, Any]) -> None:
        own = [param for param in params if flat.local(param).numel()]
        batches = [[own[index] for index in batch] for batch in self._batches(own)]
        # The weights are pooled before their moments exist, so that the copy raises no peak.
        weights = [_as_one(flat.pooled, batch) for batch in batches]
        for batch, weight in zip(batches, weights, strict=True):
            if len(batch) > 1 and not any(self.state[param] for param in batch):
                self._create_pooled_state(batch, weight)
        self.create_state(params)
        if not own:
            return
        # Gradients are only read, so a copy will do. The others are updated in place.
        grads = [_as_one(flat.joined, [param.grad for param in batch]) for batch in batches]
        exp_avgs, exp_avg_sqs = (
            [_as_one(flat.pooled, [self.state[p][name] for p in batch]) for batch in batches]
            for name in MOMENTS
        )
        self._apply(weights, grads, exp_avgs, exp_avg_sqs, group)

    def _apply(
        self,
        weights: list[Tensor],
        grads: list[Tensor],
        exp_avgs: list[Tensor],
        exp_avg_sqs: list[Tensor],
        group: dict[str, Any],
    ) -> None:
        weight_decay = group["weight_decay"]
        if weight_decay and not self.adam_w_mode:
            grads, weight_decay = list(torch._foreach_add(grads, weights, alpha=weight_decay)), 0.0
        adamw_(
            weights,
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

    def _batches(self, params: list[Any]) -> list[list[int]]:
        """Choose the parameters to step as one, since an NPU launches a kernel for each tensor.

        Small ones are joined. So are large ones whose gradients lie back to back, as experts' do.
        """
        if not (self.use_fused_kernel and params and params[0].device.type == "npu"):
            return [[index] for index in range(len(params))]
        is_movable = [MAIN_COPY in vars(param) and param.is_contiguous() for param in params]
        large = {i for i, p in enumerate(params) if is_movable[i] and p.numel() >= flat.SMALL}
        others = [batch for batch in flat.batches(params, is_movable) if batch[0] not in large]
        return others + flat.runs([param.grad for param in params], sorted(large))

    def _create_pooled_state(self, params: list[Tensor], like: Tensor) -> None:
        for name in MOMENTS:
            for param, part in zip(params, flat.parts(torch.zeros_like(like), params), strict=True):
                self.state[param][name] = part

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state that this class, Transformer Engine or `torch.optim.AdamW` saved."""
        super().load_state_dict(state_dict)
        # torch.optim.AdamW, upstream Megatron's fallback, keeps the step with each parameter.
        steps = [state.pop("step") for state in self.state.values() if "step" in state]
        if steps:
            for group in self.param_groups:
                group["step"] = int(steps[0])


def _as_one(join: Callable[[list[Tensor]], Tensor], tensors: list[Any]) -> Tensor:
    return join(tensors) if len(tensors) > 1 else flat.local(tensors[0])

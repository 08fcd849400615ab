"""Copy each token once per choice, sorted by key, and later sum the copies back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.ops.dispatch import takes_npu_kernel


class Permutation:
    """Sorts the copies of the tokens by `keys`, such as their experts, and sums them back.

    `keys` is [tokens, choices], whole numbers below 2**24. Only the `kept` lowest get a row. `like`
    tells the tokens' dtype and device, and need not hold them yet. Nothing here causes a host sync,
    or saves an activation.
    """

    def __init__(
        self, keys: Tensor, like: Tensor, kept: int | None = None, *, fused: bool = True
    ) -> None:
        self._keys = keys
        self._inverse: Tensor | None = None
        drops = kept is not None and kept < keys.numel()
        self._on_npu = (
            fused
            and not drops
            and takes_npu_kernel("npu_moe_token_permute", like, lambda: _npu_limits(like, keys))
        )
        if not self._on_npu:
            # An NPU sorts integers on its slow AI CPU.
            self._set_order(keys.flatten().float().argsort(stable=True)[:kept])

    def permute(self, tokens: Tensor) -> Tensor:
        """Copy tokens [tokens, hidden] into sorted rows [rows, hidden]. Call this first."""
        return _Move.apply(tokens, self._spread, self._collect)

    def permute_choices(self, values: Tensor) -> Tensor:
        """Sort a value per choice, [tokens, choices], into the order of the rows."""
        return values.flatten().index_select(0, self._order)

    def unpermute(self, rows: Tensor) -> Tensor:
        """Sum the rows [rows, hidden] back into their tokens [tokens, hidden]."""
        return _Move.apply(rows, self._collect, self._spread)

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """Tell the allocator that this is also used on another stream than it was made on."""
        for indices in (self._tokens, self._inverse):
            if indices is not None:
                indices.record_stream(stream)

    def _set_order(self, order: Tensor) -> None:
        choices = self._keys.shape[1]
        self._order = order
        self._tokens = order if choices == 1 else order // choices

    def _spread(self, tokens: Tensor) -> Tensor:
        if not self._on_npu or self._inverse is not None:
            return tokens.index_select(0, self._tokens)
        rows, inverse = torch.ops.npu.npu_moe_token_permute(
            tokens.contiguous(), self._keys.int().contiguous()
        )
        self._inverse = inverse
        places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)  # off the AI CPU
        self._set_order(torch.empty_like(places).scatter_(0, inverse.long(), places))
        return rows

    def _collect(self, rows: Tensor) -> Tensor:
        if self._on_npu and rows.dtype == torch.bfloat16:
            # Without weights the kernel would take each token to have one choice.
            ones = rows.new_ones(self._keys.shape)
            return torch.ops.npu.npu_moe_token_unpermute(rows.contiguous(), self._inverse, ones)
        return rows.new_zeros(len(self._keys), rows.shape[1]).index_add_(0, self._tokens, rows)


def _npu_limits(tokens: Tensor, keys: Tensor) -> dict[str, bool]:
    return {
        "bf16": tokens.dtype == torch.bfloat16,  # Ascend's sources disagree on the others
        "at most 512 choices, and 16777214 in all": keys.shape[1] <= 512
        and keys.numel() < 2**24 - 1,
    }


class _Move(torch.autograd.Function):
    """Spreading and collecting are each other's derivative."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None

"""The MLP, whose GELU is exact on an NPU too, and whose gated weight loads without a copy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from megatron_npu.layers.gelu import geglu_in_one_step, use_exact_gelu
from megatron_npu.ops.grouped_matmul import as_stack
from megatron_npu.patching import Patcher, shadowing

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
    from megatron.core.transformer.mlp import MLP


def mlp_init(original: Callable[..., None], self: MLP, *args: Any, **kwargs: Any) -> None:
    """Build the MLP, and choose its GELU."""
    original(self, *args, **kwargs)
    self.as_one_activation = geglu_in_one_step(self)
    use_exact_gelu(self)


def forward(original: Callable[..., Any], self: MLP, *args: Any, **kwargs: Any) -> Any:
    """Run the MLP. Megatron would split a GeGLU's input, so it is shown no gate meanwhile."""
    with shadowing(self, **vars(self).get("as_one_activation", {})):
        return original(self, *args, **kwargs)


def apply_swiglu_sharded_factory(
    original: Callable[..., ShardedTensorFactory], *args: Any, **kwargs: Any
) -> ShardedTensorFactory:
    """Describe a gated weight as its two halves, which are loaded in place and not copied."""
    factory = original(*args, **kwargs)
    merge = functools.partial(_merge_halves, factory.merge_fn)
    factory.merge_fn = functools.update_wrapper(merge, factory.merge_fn)  # ms-swift reads its name
    return factory


def _merge_halves(concatenate: Callable[[Any], Tensor], halves: list[Tensor]) -> Tensor:
    are_alike = len(halves) == 2 and halves[0].shape == halves[1].shape and halves[0].numel() > 0
    whole = as_stack(halves) if are_alike else None
    return concatenate(halves) if whole is None else whole.flatten(0, 1)


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.transformer.mlp.apply_swiglu_sharded_factory",
        apply_swiglu_sharded_factory,
        why="Loading would hold a second copy of every gated weight",
    )
    patcher.wrap(
        "megatron.core.transformer.mlp.MLP.__init__",
        mlp_init,
        why="On an NPU F.gelu silently computes the tanh form",
    )
    patcher.wrap("megatron.core.transformer.mlp.MLP.forward", forward, why="GeGLU is one kernel")

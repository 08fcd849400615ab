"""The chained optimizer."""

from collections.abc import Callable
from typing import Any

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def count_zeros(original: Callable[[Any], int], self: Any) -> int:
    return original(self) if self.config.log_num_zeros_in_grad else 0


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.optimizer.optimizer.ChainedOptimizer.count_zeros",
        count_zeros,
        why="Count zero gradients only under --log-num-zeros-in-grad",
        releases=Releases(before="0.13"),
    )

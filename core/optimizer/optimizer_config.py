"""The checks of the optimizer's config."""

from collections.abc import Callable
from typing import Any

from megatron.core.optimizer import OptimizerConfig

from megatron_npu.patching import Patcher, shadowing
from megatron_npu.releases import Releases


def check_config(original: Callable[[Any], None], self: OptimizerConfig) -> None:
    """Megatron looks for Transformer Engine's Adam, unless the optimizer is on the host."""
    is_skipped = self.use_precision_aware_optimizer or self.optimizer_cpu_offload
    with shadowing(self, optimizer_cpu_offload=is_skipped):
        original(self)


def patch(patcher: Patcher) -> None:
    for method, releases in (
        ("__post_init__", Releases(before="0.21")),
        ("validate", Releases(since="0.21")),
    ):
        patcher.wrap(
            f"megatron.core.optimizer.optimizer_config.OptimizerConfig.{method}",
            check_config,
            why="The precision-aware optimizer runs on our Adam",
            releases=releases,
        )

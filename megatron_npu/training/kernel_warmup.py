"""No kernel is warmed up."""

from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def warmup_training_kernels(*args: object, **kwargs: object) -> None:
    """Do nothing: the functions that Megatron would compile ahead of time run eagerly."""


def patch_kernel_warmup(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.training.kernel_warmup.warmup_training_kernels",
        warmup_training_kernels,
        why="Nothing is compiled, and the warm-up ends in calls that need a GPU",
        releases=Releases(since="0.20"),
    )

"""The pipeline's utilities, of which one asks NVIDIA's libraries about the GPU."""

from collections.abc import Callable

from megatron_npu import backends, compat
from megatron_npu.patching import Patcher


def set_affinity(original: Callable[[], None]) -> None:
    """Bind the process to its GPU's cores. torch_npu does so itself, by CPU_AFFINITY_CONF."""
    if backends.activate().name == "cuda":
        original()


def patch(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.pipeline_parallel.utils.set_ideal_affinity_for_current_gpu",
        set_affinity,
        why="Activation offloading would need cuda-python",
        releases=compat.OFFLOADS_ACTIVATIONS,
    )

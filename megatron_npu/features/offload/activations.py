"""Keep Megatron's offloading of activations in step with a batch that grows."""

import importlib

import torch

from megatron_npu.settings.options import get

_MODULE = "megatron.core.pipeline_parallel.fine_grained_activation_offload"


def expect(config: object, micro_batches: int) -> None:
    """Have Megatron learn the schedule again if a step has another number of micro-batches.

    It plans for those of the first step, and would offload nothing of any further one.
    """
    if not (get(config, "fine_grained_activation_offloading") and torch.is_grad_enabled()):
        return
    manager = importlib.import_module(_MODULE).PipelineOffloadManager
    if vars(manager.get_instance()).setdefault("micro_batches", micro_batches) != micro_batches:
        manager.reset_instance()
        manager.get_instance().micro_batches = micro_batches

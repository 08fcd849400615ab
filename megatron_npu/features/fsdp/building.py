"""Build a model that FSDP is about to shard, and give it its first weights while it is whole."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from megatron.core import parallel_state
from torch import nn

from megatron_npu.checkpoints.source import Source
from megatron_npu.checkpoints.weights import load_any_format
from megatron_npu.features.fsdp.placement import parameters_off_the_device


def build_whole(build: Callable[[], nn.Module], source: Source, off_device: bool) -> nn.Module:
    """Build the model. The first rank of each data-parallel group hands its weights to the rest."""
    is_first = parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
    with parameters_off_the_device(is_first) if off_device else nullcontext():
        model = build()
    if source.is_ours_to_load and source.folder:
        takes_part = is_first or source.format == "torch"  # all ranks check a file's shapes
        with torch.device("cpu"):  # Megatron's is meta here, where no collective works
            load_any_format([model], source.folder, lambda name: takes_part)
    return model

"""Give each data loader a generator of its own."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from megatron_npu.patching import Patcher


def build_pretraining_data_loader(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A loader draws a seed as it starts, after a resumed run has restored the default generator,
    # which on the cpu backend is dropout's too.
    loader = original(*args, **kwargs)
    if isinstance(loader, DataLoader) and loader.generator is None:
        seed = importlib.import_module("megatron.training").get_args().seed
        loader.generator = torch.Generator().manual_seed(seed)
    return loader


def patch_data_loaders(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.training.training.build_pretraining_data_loader",
        build_pretraining_data_loader,
        why="Starting a data loader must not move the generator that a resume has restored",
    )

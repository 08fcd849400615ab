"""Ask every layer below us for results that repeat bit for bit."""

import os
import random

import numpy
import torch
import torch.utils.deterministic

from megatron_npu.backends.redirect import assign


def request_deterministic_algorithms() -> None:
    """Ask torch, HCCL and cuBLAS for deterministic results. Call this before they start."""
    # HCCL and cuBLAS read these as they start.
    os.environ["HCCL_DETERMINISTIC"] = "true"
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    # Otherwise every `empty` costs a fill.
    assign(torch.utils.deterministic, fill_uninitialized_memory=False)


def seed_everything(seed: int) -> None:
    """Seed the generators of Python, numpy and torch."""
    os.environ["PYTHONHASHSEED"] = str(seed)  # for the processes that this one starts
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)  # seeds the devices too

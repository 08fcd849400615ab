"""Run one of NVIDIA's scripts in a pool of stock ranks, with no more than the device redirected."""

import collections
import contextlib
import importlib.util
import io
import runpy
import sys
from unittest import mock

import torch


def _give_legacy_models_their_groups():
    """Later releases' schedules ask every model for them."""
    from megatron.core import process_groups_config
    from megatron.legacy.model import GPTModel

    if groups := getattr(process_groups_config, "ProcessGroupCollection", None):
        GPTModel.vp_stage = None
        GPTModel.pg_collection = property(lambda self: groups.use_mpu_process_groups())


def run(script, words):
    """Return what it prints."""
    from megatron.training import arguments, initialize, training

    sys.argv = [script, *words]
    cuda = dict.fromkeys(("is_available", "device_count"), lambda: 1)
    for gauge in ("allocated", "reserved"):
        cuda[f"memory_{gauge}"] = cuda[f"max_memory_{gauge}"] = lambda: 0
    cuda["memory_stats"] = lambda: collections.defaultdict(int)
    if importlib.util.find_spec("megatron.core.process_groups_config"):
        _give_legacy_models_their_groups()
    try:
        with (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.object(initialize, "_compile_dependencies"),
            mock.patch.object(training, "set_jit_fusion_options"),
            mock.patch.object(arguments, "get_device_arch_version", lambda: 8),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            runpy.run_path(script, run_name="__main__")
    finally:
        training.destroy_global_state()
    return printed.getvalue()

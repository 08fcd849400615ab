"""Run Megatron's own `pretrain` again and again in a pool of ranks."""

import contextlib
import io
import os
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from megatron_npu.errors import CheckpointError
from megatron_npu.ops import flat
from megatron_npu.settings import options
from tests.harness.groups import reuse_groups
from tests.harness.leftovers import forget_the_model
from tests.training.scripts import SMALL, logged


def run_pretrain(flags, die_in_save=None, small=SMALL, script=None):
    """Return the logged steps and the final weights, or the CheckpointError's message."""
    try:
        printed, weights = printed_and_weights(flags, die_in_save, small, script)
    except CheckpointError as error:
        return str(error)
    return logged(SimpleNamespace(stdout=printed)), weights


def printed_and_weights(flags, die_in_save=None, small=SMALL, script=None):
    from megatron.training import training

    from megatron_npu.features.gpt_script import pretrain_gpt

    reuse_groups()
    torch.use_deterministic_algorithms(False)  # which an earlier run in this process may have set
    sys.argv = ["pretrain_gpt.py", *small.split(), *flags.split()]
    models, setup, save = [], training.setup_model_and_optimizer, training.save_checkpoint

    def keep_model(*args, **kwargs):
        result = setup(*args, **kwargs)
        models.extend(result[0])
        return result

    def save_or_die(iteration, *args, **kwargs):
        if iteration == die_in_save:
            die_while_writing()
        return save(iteration, *args, **kwargs)

    spies = {"setup_model_and_optimizer": keep_model, "save_checkpoint": save_or_die}
    try:
        with (
            mock.patch.multiple(training, **spies),
            contextlib.redirect_stdout(io.StringIO()) as out,
        ):
            runpy.run_path(script, run_name="__main__") if script else pretrain_gpt()
    finally:
        training.destroy_global_state()
        forget_the_model()
        options.reset_defaults()  # those of a --patch-config
    weights = [
        flat.local(p).detach().float().cpu().numpy().tobytes()
        for m in models
        for p in m.parameters()
    ]
    return out.getvalue(), weights


def die_while_writing():
    """From now on this rank kills itself after it has written a part of its tensors."""
    save, rank_process = torch.save, os.getpid()

    def save_a_part(value, file, *args, **kwargs):
        if isinstance(file, str | Path) and "model_optim_rng" in str(file):
            Path(file).write_bytes(b"PK\3\4")
        elif not isinstance(value, torch.Tensor):
            return save(value, file, *args, **kwargs)
        os.kill(rank_process, signal.SIGKILL)  # older releases write in a forked child
        os._exit(1)

    torch.save = save_a_part

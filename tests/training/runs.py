"""Run one step of `pretrain` in a pool of ranks, under our script or NVIDIA's, and look at it."""

import logging
import re
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

import megatron_npu
from megatron_npu.errors import MegatronNpuError
from tests.harness.pretraining import printed_and_weights
from tests.skips import CHECKOUT, needs_checkout

NVIDIAS = str(Path(CHECKOUT or "", "pretrain_gpt.py"))
under_each_script = pytest.mark.parametrize(
    "script",
    [pytest.param(None, id="ours"), pytest.param(NVIDIAS, id="NVIDIA's", marks=needs_checkout)],
)
# All that a run needs but for its model and its data.
RUN = (
    "--seq-length 32 --micro-batch-size 1 --global-batch-size 2 --train-iters 1 --lr 1e-2 "
    "--lr-decay-style constant --split 1,0,0 --log-interval 1 --eval-iters 0 --eval-interval 9 "
    "--num-workers 0"
)


class Outcome(NamedTuple):
    printed: str
    notices: str
    error: str  # ours, if one ended the run
    grad_norms: list  # of each step, unrounded
    buffers: dict  # after the last step

    def logged(self, name="lm loss"):
        assert not self.error
        return [float(value) for value in re.findall(rf"\| {name}: (\S+)", self.printed)]


def _observe(flags, common, script):
    from megatron.training import training

    step, norms, buffers, notices = training.train_step, [], {}, []

    def spy(*args, **kwargs):
        result = step(*args, **kwargs)
        norms.append(float(result[5]))
        buffers.update({name: x.tolist() for name, x in args[2][0].named_buffers()})
        return result

    handler = logging.Handler()
    handler.emit = lambda record: notices.append(record.getMessage())
    megatron_npu.log.logger.addHandler(handler)
    megatron_npu.log.notice.cache_clear()
    printed = error = ""
    try:
        with mock.patch.object(training, "train_step", spy):
            printed, _ = printed_and_weights(flags, small=common, script=script)
    except MegatronNpuError as caught:
        error = str(caught)
    finally:
        megatron_npu.log.logger.removeHandler(handler)
    return Outcome(printed, "\n".join(notices), error, norms, buffers)


def observe(pool, flags, common=RUN, script=None):
    """The log is the last rank's, and the notices are the first one's."""
    first, *_, last = pool.call_all(_observe, flags, common, script)
    return last._replace(notices=first.notices, printed=first.printed + last.printed)

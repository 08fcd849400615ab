"""Run `pretrain` in a pool of ranks, and count the calls by which a feature shows that it ran."""

import collections
import contextlib
import logging
import pkgutil
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy

import megatron_npu
from tests.harness.pretraining import printed_and_weights
from tests.training.scripts import SMALL, data_flags, logged


class Run(NamedTuple):
    steps: dict  # each iteration's loss and gradient norm
    weights: list  # of each rank
    calls: collections.Counter  # on the last rank
    notices: str
    printed: str

    def assert_ends_as(self, other, tolerance=0.0):
        """`tolerance` is for the mean distance of the weights, which a step moves by about 1e-2."""
        assert self.steps.keys() <= other.steps.keys()
        last = max(self.steps)
        if not tolerance:
            assert self.weights == other.weights
        for ours, theirs in zip(self.weights, other.weights, strict=True):
            ours, theirs = (numpy.frombuffer(b"".join(x), "float32") for x in (ours, theirs))
            assert numpy.abs(ours - theirs).mean() <= tolerance
        assert abs(self.steps[last][1] / other.steps[last][1] - 1) <= 100 * tolerance


def _counting(calls, name, function):
    def count(*args, **kwargs):
        calls[name] += 1
        return function(*args, **kwargs)

    return count


def _train(flags, counted, script, small):
    calls, notices = collections.Counter(), []
    handler = logging.Handler()
    handler.emit = lambda record: notices.append(record.getMessage())
    megatron_npu.log.notice.cache_clear()
    with contextlib.ExitStack() as stack:
        megatron_npu.log.logger.addHandler(handler)
        stack.callback(megatron_npu.log.logger.removeHandler, handler)
        for name, target in counted.items():
            spy = _counting(calls, name, pkgutil.resolve_name(target))
            stack.enter_context(mock.patch(target, spy))
        printed, weights = printed_and_weights(flags, small=small, script=script)
    return printed, weights, calls, "\n".join(notices)


def train(pool, flags, counted=None, script=None, small=SMALL):
    """`counted` has a name for each dotted path of a function whose calls are to be counted."""
    flags = flags if "--data-path" in flags else f"{data_flags()} {flags}"
    printed, weights, calls, notices = zip(
        *pool.call_all(_train, flags, counted or {}, script, small), strict=True
    )
    steps = logged(SimpleNamespace(stdout=printed[-1]))
    return Run(steps, list(weights), calls[-1], notices[0], "".join(printed))

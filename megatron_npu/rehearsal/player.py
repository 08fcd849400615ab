"""Play one rank of a job: Megatron's own `pretrain`, up to the start of its third step.

Each function here changes its process for good, so it runs in a fork of its own.
"""

import logging.handlers
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from megatron.training import arguments, training

from megatron_npu import compat
from megatron_npu.backends.redirect import assign
from megatron_npu.errors import OptionError, SetupError
from megatron_npu.features import gpt_script
from megatron_npu.log import logger
from megatron_npu.ops import usage
from megatron_npu.patching.patcher import wrapped
from megatron_npu.rehearsal import made_up, memory
from megatron_npu.rehearsal.advice import Settings, settings_of
from megatron_npu.rehearsal.device.rank import MOST_MEMORY, become_rank
from megatron_npu.rehearsal.device.recorder import Recorder
from megatron_npu.rehearsal.events import Recording
from megatron_npu.rehearsal.job import Job, job_of, samples_at_once
from megatron_npu.rehearsal.report import Stage
from megatron_npu.rehearsal.request import Request
from megatron_npu.settings.options import parsed_arguments
from megatron_npu.training import global_vars


@dataclass(frozen=True)
class Played:
    """What one rank has shown."""

    stage: Stage
    recording: Recording
    flops: float  # of the whole job's step, as Megatron counts them
    settings: Settings
    fallbacks: list[str]


class _Enough(BaseException):
    """Ends `pretrain` early with a result, past whatever catches its errors."""


def survey(request: Request) -> tuple[Job, list[str]]:
    """Have the job's flags validated, as its first rank would. Return its notices too."""

    def describe(args: Namespace) -> NoReturn:
        job = job_of(args, request)
        args.padded_vocab_size = job.vocabulary
        arguments.core_transformer_config_from_args(args)  # which has checks of its own
        messages = [record.getMessage().removeprefix("megatron_npu: ") for record in log.buffer]
        raise _Enough((job, messages))

    logger.addHandler(log := logging.handlers.BufferingHandler(sys.maxsize))
    os.environ.update(RANK="0", WORLD_SIZE=str(request.devices))
    assign(global_vars, prepare=describe)
    try:
        return _pretrain(request)
    except (AssertionError, ValueError) as error:
        if type(error) not in (AssertionError, ValueError):
            raise
        message = f"Megatron refuses these flags: {error}"
        if "--use-checkpoint-args" in request.flags:
            message += "\n--use-checkpoint-args needs the checkpoint. Without it, give its flags."
        raise OptionError(message) from error


def is_valid(request: Request) -> bool:
    try:
        survey(request)
    except OptionError:
        return False
    return True


def play(request: Request, job: Job, rank: int) -> Played:
    """Run two steps as this rank, and return the second one's events and the memory of both."""
    recorder, peers = become_rank(rank, request)
    observer = _Observer(job, rank, recorder)

    def prepare(original: Callable[[Namespace], Any], args: Namespace) -> Any:
        made_up.replace_files(args, job.vocabulary, tempfile.mkdtemp())
        made_up.make_up_documents(request.document_length or max(args.seq_length // 4, 1))
        args.global_batch_size = job.rehearsed_micro_batches * samples_at_once(args)
        peers.received_shape = _shape_between_stages(args)
        return original(args)

    def datasets(original: Callable[..., Any], counts: Any, *args: Any, **kwargs: Any) -> Any:
        needed = (made_up.STEPS + 1) * parsed_arguments().global_batch_size
        return original([needed, 0, 0], *args, **kwargs)

    made_up.make_up_routing(request.routing_skew)
    assign(global_vars, prepare=wrapped(global_vars.prepare, prepare))
    assign(
        gpt_script,
        datasets=wrapped(gpt_script.datasets, datasets),
        forward_step=wrapped(gpt_script.forward_step, observer.forward_step),
    )
    assign(
        training,
        setup_model_and_optimizer=wrapped(training.setup_model_and_optimizer, observer.set_up),
        train_step=wrapped(training.train_step, observer.train_step),
    )
    try:
        return _pretrain(request)
    except torch.OutOfMemoryError:
        raise OptionError(
            f"Rank {rank} alone needs more than {MOST_MEMORY >> 40} TiB, which is more than can be "
            "rehearsed. Split the model with --pipeline-model-parallel-size, "
            "--tensor-model-parallel-size and --expert-model-parallel-size."
        ) from None


def _pretrain(request: Request) -> Any:
    sys.argv = ["megatron-npu rehearse", *request.flags]
    try:
        gpt_script.pretrain_gpt()
    except _Enough as enough:
        return enough.args[0]
    raise SetupError("The job has ended before its third step. Raise --train-samples.")


def _shape_between_stages(args: Namespace) -> tuple[int, int, int]:
    shares = args.context_parallel_size
    if args.sequence_parallel:
        shares *= args.tensor_model_parallel_size
    return args.seq_length // shares, args.micro_batch_size, args.hidden_size


class _Observer:
    """Stands around the functions of the training loop, and reads the allocator between them."""

    def __init__(self, job: Job, rank: int, recorder: Recorder) -> None:
        self._job, self._rank, self._recorder = job, rank, recorder
        self._npu = torch.get_device_module("npu")
        self._steps = 0
        self._forward_passes: list[int] = []  # where each begins among the step's events
        self._pinned: list[int] = []  # at each forward pass, from the first step on

    def set_up(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._chunks, self._optimizer, scheduler = original(*args, **kwargs)
        self._optimizer.step = wrapped(self._optimizer.step, self._update)
        return self._chunks, self._optimizer, scheduler

    def forward_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._forward_passes.append(len(self._recorder.events))
        self._pinned.append(memory.pinned_bytes())
        return original(*args, **kwargs)

    def _update(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note the state as it is at the step's peak, which lies in the passes or in the update."""
        peak = self._npu.max_memory_allocated()
        self._state = memory.state_of(self._chunks, self._optimizer)
        result = original(*args, **kwargs)
        if self._npu.max_memory_allocated() > peak:
            self._state = memory.state_of(self._chunks, self._optimizer)
        return result

    def train_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A step lasts until the next one starts, so that it includes its logging."""
        if self._steps == made_up.STEPS:
            raise _Enough(self._played())
        if self._steps == 1:
            self._resting = self._npu.memory_allocated()
            self._first_peak = self._npu.max_memory_allocated()
            self._npu.reset_peak_memory_stats()
        self._recorder.take()
        self._forward_passes.clear()
        self._steps += 1
        return original(*args, **kwargs)

    def _played(self) -> Played:
        job, args, peak = self._job, parsed_arguments(), self._npu.max_memory_allocated()
        period, pinned = None, memory.pinned_bytes()
        if job.repeats:
            start, stop = job.period.start, job.period.stop
            period = slice(self._forward_passes[start], self._forward_passes[stop])
            # Megatron keeps all of a step's batches, to be able to run it again.
            pinned += job.repeats * (self._pinned[stop] - self._pinned[start])
        stage = Stage(
            self._rank,
            self._resting,
            self._first_peak,
            peak,
            *self._state,
            activation_bytes=peak - sum(self._state),
            hccl_bytes=memory.hccl_bytes(),
            pinned_host_bytes=pinned,
        )
        return Played(
            stage,
            Recording(self._rank, self._recorder.take(), period),
            compat.flops_of_a_batch(args, job.micro_batches * samples_at_once(args)),
            settings_of(args),
            sorted(why for reasons in usage.fallbacks.values() for why in reasons),
        )

"""`--profile` runs the backend's own profiler around Megatron's loop, in the place of CUDA's."""

import functools
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist

from megatron_npu import backends
from megatron_npu.backends.profiler import create_profiler
from megatron_npu.errors import OptionError
from megatron_npu.log import notice
from megatron_npu.patching import holding
from megatron_npu.settings import options

_profiler: ContextVar[Any] = ContextVar("profiler", default=None)


@contextmanager
def recording(args: Namespace) -> Iterator[None]:
    """Profile the steps taken within this, if the flags ask for that on this rank."""
    if not (options.get(args, "backend_profile") and _is_profiled(args.profile_ranks)):
        yield
        return
    with _create(args) as profiler, holding(_profiler, profiler):
        try:
            yield
        finally:
            if profiler.step_num <= args.profile_step_start + 1:
                notice("training ended before a step was profiled. Lower --profile-step-start.")


def step() -> None:
    """Tell the profiler, if there is one, that a step has ended."""
    if (profiler := _profiler.get()) is not None:
        profiler.step()


def _is_profiled(ranks: list[int]) -> bool:
    return not ranks or -1 in ranks or dist.get_rank() in ranks


def _create(args: Namespace) -> Any:
    option = functools.partial(options.value, args)
    folder = option("profile_save_path")
    try:
        os.makedirs(folder, exist_ok=True)  # the Ascend profiler would only log its failure
    except OSError as error:
        raise OptionError(
            f"Cannot create --profile-save-path {folder}: {error.strerror}."
        ) from None
    return create_profiler(
        backends.activate().name,
        folder=folder,
        worker=f"rank{dist.get_rank()}",
        skip=args.profile_step_start,
        record=args.profile_step_end - args.profile_step_start,
        level=option("profile_level"),
        with_cpu=option("profile_with_cpu"),
        profile_memory=option("profile_with_memory"),
        with_stack=option("profile_with_stack") or _collects(args, "callstack"),
        record_shapes=option("profile_record_shapes") or _collects(args, "shapes"),
    )


def _collects(args: Namespace, what: str) -> bool:
    return getattr(args, f"pytorch_profiler_collect_{what}", False)  # Megatron's own flags

"""`--profile` runs the backend's own profiler around Megatron's loop, where stock uses CUDA's."""

import functools
import importlib
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist

from megatron_npu.backends.profiler import create_profiler
from megatron_npu.errors import OptionError, UnsupportedError
from megatron_npu.log import notice
from megatron_npu.patching import Patcher
from megatron_npu.settings import options

_profiler: ContextVar[Any] = ContextVar("profiler", default=None)


def take_over_profiling(backend: str, args: Any) -> None:
    """Move `--profile` to `args.backend_profile`, so that Megatron starts no profiler as well."""
    if backend != "cuda" and getattr(args, "record_memory_history", False):
        raise UnsupportedError(
            "--record-memory-history uses CUDA's tools. Use --profile --profile-with-memory."
        )
    # Megatron's use of torch.profiler works as it is, except on the older torch_npu releases.
    is_megatrons = backend != "npu" and getattr(args, "use_pytorch_profiler", False)
    if is_megatrons or not getattr(args, "profile", False):
        return
    if not 0 <= args.profile_step_start < args.profile_step_end:
        raise OptionError(
            f"--profile-step-end {args.profile_step_end} must be above --profile-step-start "
            f"{args.profile_step_start}, and neither may be negative."
        )
    if getattr(args, "pytorch_profiler_collect_chakra", False):
        raise UnsupportedError(
            "--pytorch-profiler-collect-chakra needs --use-pytorch-profiler, off the npu backend."
        )
    args.backend_profile, args.profile, args.use_pytorch_profiler = True, False, False


def train(backend: str, original: Callable[..., Any], *positional: Any, **keywords: Any) -> Any:
    args = importlib.import_module("megatron.training").get_args()
    if not (getattr(args, "backend_profile", False) and _is_profiled(args.profile_ranks)):
        return original(*positional, **keywords)
    with _create(backend, args) as profiler:
        token = _profiler.set(profiler)
        try:
            return original(*positional, **keywords)
        finally:
            _profiler.reset(token)
            if profiler.step_num <= args.profile_step_start + 1:
                notice("training ended before a step was profiled. Lower --profile-step-start.")


def _is_profiled(ranks: list[int]) -> bool:
    return not ranks or -1 in ranks or dist.get_rank() in ranks


def _create(backend: str, args: Any) -> Any:
    option = functools.partial(options.value, args)
    folder = option("profile_save_path")
    try:
        os.makedirs(folder, exist_ok=True)  # the Ascend profiler would only log its failure
    except OSError as error:
        raise OptionError(
            f"Cannot create --profile-save-path {folder}: {error.strerror}."
        ) from None
    return create_profiler(
        backend,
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


def _collects(args: Any, what: str) -> bool:
    return getattr(args, f"pytorch_profiler_collect_{what}", False)  # Megatron's own flags


def train_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if (profiler := _profiler.get()) is not None:
        profiler.step()
    return result


def patch_profiling(patcher: Patcher) -> None:
    module, why = "megatron.training.training", "--profile runs the backend's own profiler"
    patcher.wrap(f"{module}.train", functools.partial(train, patcher.backend.name), why=why)
    patcher.wrap(f"{module}.train_step", train_step, why=why)

"""Refuse a run that would train nothing, or that would write over another run's iterations."""

import zipfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_npu.checkpoints.formats.detection import RANK_FILE, format_of
from megatron_npu.checkpoints.formats.torch_dist import (
    how_to_track,
    is_tracked,
    iteration_of,
    iterations_in,
    tracked,
)
from megatron_npu.errors import CheckpointError, OptionError
from megatron_npu.log import notice
from megatron_npu.settings.defaults import is_typed
from megatron_npu.settings.options import get
from megatron_npu.settings.options.option import flag_of


def check(args: Namespace, saved: Mapping[str, Any], has_weights: bool) -> None:
    """Check a run whose `args.load` is settled. `saved` are its source's arguments."""
    if not get(args, "enable_high_availability"):  # which may have been killed in its first save
        for folder in filter(None, {args.load, args.save}):
            _refuse_a_lost_tracker(Path(folder))
    if get(args, "skip_train") and args.load and not has_weights:
        raise CheckpointError(
            f"--load {args.load} holds no checkpoint, so --skip-train would evaluate random "
            "weights. Correct the path."
        )
    if get(args, "skip_train") or get(args, "ckpt_convert_format"):
        return
    is_in_place = args.load and args.save and Path(args.load).resolve() == Path(args.save).resolve()
    start = 0 if args.finetune else _latest(args.load, args.ckpt_step)
    if start and not is_in_place:
        _refuse_an_idle_run(args, start, saved)
    is_a_rollback = is_in_place and start and args.ckpt_step
    if (reached := _latest(args.save)) > start and not is_a_rollback:
        raise OptionError(
            f"--save {args.save} holds iteration {reached}, and this run would start again at "
            f"{start} and write over it. To resume, pass --load {args.save} without --finetune, "
            "--no-load-optim and --no-load-rng; --pretrained-checkpoint can name the first "
            "weights. To start anew, name another --save."
        )
    if start and is_in_place:
        _tell_what_is_not_resumed(start)
    if args.load and not (has_weights or is_in_place):
        notice(f"--load {args.load} holds no checkpoint, so the run starts from random weights.")


def _tell_what_is_not_resumed(start: int) -> None:
    """MindSpeed's scripts have these flags for their first start, and a relaunch keeps them."""
    for name, part in (("no_load_optim", "optimizer's state"), ("no_load_rng", "random state")):
        if is_typed(name):
            notice(
                f"Under {flag_of(name)} the run goes on from iteration {start} with a new {part}. "
                "Leave it out to resume exactly."
            )


def _latest(folder: str | None, step: int | None = None) -> int:
    if not (folder and is_tracked(folder)):
        return 0
    return iteration_of(tracked(Path(folder), step)) or 0


def _refuse_a_lost_tracker(folder: Path) -> None:
    """A run that was killed in its first save leaves one incomplete iteration, and no tracker."""
    iterations = iterations_in(folder)
    if not iterations or is_tracked(folder):
        return
    if len(iterations) > 1 or _is_complete(folder / f"iter_{iterations[0]:07}"):
        raise CheckpointError(
            f"{folder} holds iterations but no tracker, so Megatron would take it for empty. "
            + how_to_track(folder)
        )


def _is_complete(iteration: Path) -> bool:
    """PyTorch writes a distributed checkpoint's metadata last, and a file's directory last."""
    if format_of(iteration) != "torch":
        return format_of(iteration) is not None
    files = [folder / RANK_FILE for folder in iteration.glob("mp_rank_*")]
    return all(map(zipfile.is_zipfile, files))


def _refuse_an_idle_run(args: Namespace, start: int, saved: Mapping[str, Any]) -> None:
    if args.train_iters:
        is_done, limit = start >= args.train_iters, f"--train-iters {args.train_iters}"
    else:
        samples = get(args, "train_samples")
        is_done = samples and saved.get("consumed_train_samples", 0) >= samples
        limit = f"--train-samples {samples}"
    if not is_done:
        return
    message = (
        f"--load {args.load} resumes at iteration {start}, which has reached {limit}, so nothing "
        "is trained. To start a new stage from its weights, pass --finetune. To go on with that "
        "run, raise the limit. To evaluate only, pass --skip-train."
    )
    if args.save:
        raise OptionError(message)
    notice(message)

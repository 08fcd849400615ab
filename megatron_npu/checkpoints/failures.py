"""Name the cause when a checkpoint cannot be written or read, which PyTorch's errors hide."""

import errno
import re
import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException

from megatron_npu.checkpoints.formats import torch_file
from megatron_npu.checkpoints.formats.detection import format_of
from megatron_npu.checkpoints.formats.torch_dist import cut_files
from megatron_npu.errors import CheckpointError, MegatronNpuError

# What PyTorch's writer says when a write fails, what the system says, and what is left of that
# when Megatron 0.17 reports it.
_FAILED_WRITE = re.compile(
    rf"unexpected pos|file write failed|Errno ({errno.ENOSPC}|{errno.EDQUOT}|{errno.EFBIG})\b"
    r"|os error (27|28|122)\b|starting worker \d+, error: <class 'OSError'>"
)


@contextmanager
def explaining_a_full_disk(folder: str | Path) -> Iterator[None]:
    """Go around the writing of a checkpoint into a folder."""
    try:
        yield
    except (Exception, CheckpointException) as error:
        is_explained = isinstance(error, MegatronNpuError)
        if is_explained or not _FAILED_WRITE.search("".join(traceback.format_exception(error))):
            raise
        place = next(
            path for path in (Path(folder), *Path(folder).absolute().parents) if path.exists()
        )
        free = shutil.disk_usage(place).free >> 20
        raise CheckpointError(
            f"Cannot write the checkpoint in {folder}: the disk is full, or a quota or a limit on "
            f"the size of files is reached ({free} MiB are free). Make room and run again. What "
            "was saved earlier is intact."
        ) from error


@contextmanager
def explaining_damage(folder: str | Path) -> Iterator[None]:
    """Go around the loading of one iteration's folder."""
    try:
        yield
    except (Exception, CheckpointException, SystemExit) as error:
        if not isinstance(error, MegatronNpuError):
            _refuse_damaged_files(Path(folder))
        raise


def _refuse_damaged_files(folder: Path) -> None:
    if format_of(folder) == "torch":
        for path in folder.glob(f"mp_rank_*/{torch_file.RANK_FILE}"):
            torch_file.read(path)
    elif any(folder.glob("*.distcp")) and (problems := cut_files(folder)):
        more = f", and {len(problems) - 1} more files are damaged" if len(problems) > 1 else ""
        raise CheckpointError(
            f"The checkpoint {folder} is incomplete: {problems[0]}{more}. Copy it again, or load "
            "an earlier iteration with --ckpt-step."
        )

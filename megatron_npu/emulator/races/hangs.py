"""End a job in which every rank waits for another, and say where each one is.

A rank that is stuck writes that into the shared folder, again and again. If the notes of all ranks
that have not finished are fresh, nothing can move any more. A rank that is merely slow, or that
sleeps, writes none.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import uuid
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from megatron_npu.emulator import runtime
from megatron_npu.emulator.hccl.communicator import WAITS
from megatron_npu.emulator.races import findings
from megatron_npu.emulator.source import line_of
from megatron_npu.files import atomic_write

_INTERVAL = 0.5  # seconds between two looks
_LOOKS = 4  # in a row at which all ranks must be stuck
_IDLE = 0.1  # the share of a core below which a process only waits
_DISTRIBUTED = ("torch.distributed.distributed_c10d", "torch_npu.distributed.distributed_c10d")
# In these a thread waits for another thread of its process.
_JOINING = ("threading", "torch.autograd.graph")


def watch() -> None:
    """Watch this rank of the default process group from now on."""
    if dist.is_initialized():
        _watch_once(dist.group.WORLD, os.getpid())


@functools.lru_cache(maxsize=1)
def _watch_once(world: dist.ProcessGroup, pid: int) -> None:
    store = dist.distributed_c10d._get_default_store()
    job = store.compare_set("megatron_npu/emulator/job", "", uuid.uuid4().hex).decode()
    shared = findings.folder()
    assert shared is not None
    notes = [shared / f"{job}-{rank}" for rank in range(world.size())]
    runtime.start_thread(_watch, id(world), notes, world.rank())
    atexit.register(_say_it_has_finished, notes[world.rank()], pid)


def _say_it_has_finished(note: Path, pid: int) -> None:
    if os.getpid() == pid:  # and not a fork of that rank's
        with contextlib.suppress(OSError):
            note.with_suffix(".finished").touch()


def _watch(world: int, notes: list[Path], rank: int) -> None:
    looks, last_seen = 0, None
    while id(dist.group.WORLD) == world:
        started = time.process_time()
        time.sleep(_INTERVAL)
        is_idle = time.process_time() - started < _IDLE * _INTERVAL
        with contextlib.suppress(OSError):  # the folder goes when the command ends
            if is_idle and (state := _where_it_is_stuck(rank)):
                with atomic_write(notes[rank], "w") as file:
                    file.write(state)
            else:
                notes[rank].unlink(missing_ok=True)
        states = _if_all_are_fresh(notes)
        looks, last_seen = (looks + 1 if states and states == last_seen else 0), states
        if states and looks == _LOOKS:
            findings.report("A hang, since every rank waits for another:\n" + "\n".join(states))
            os._exit(1)  # the main thread may be waiting in C++, which no exception reaches
    _say_it_has_finished(notes[rank], os.getpid())


def _where_it_is_stuck(rank: int) -> str | None:
    """Describe what this rank waits for, if its program cannot go on without other ranks."""
    frames, waits = sys._current_frames(), WAITS.copy()
    own = [thread for thread in threading.enumerate() if thread.name != runtime.THREAD_NAME]
    in_a_call = [
        frame
        for thread in own
        if (frame := frames.get(thread.ident or 0))
        and (thread in waits or _is_in_torch_distributed(frame))
    ]
    main = frames[threading.main_thread().ident or 0]
    # A thread that listens for a message holds nothing up, unless the main one waits for it.
    if in_a_call and (main in in_a_call or main.f_globals.get("__name__") in _JOINING):
        return _described(rank, in_a_call[0], waits)
    return _described(rank, main, waits) if runtime.is_host_waiting() else None


def _described(rank: int, frame: FrameType, waits: dict[threading.Thread, str]) -> str:
    reasons = "".join(f"\n    until {reason}" for reason in sorted(waits.values()))
    return f"  rank {rank} waits at {line_of(frame)}{reasons}"


def _is_in_torch_distributed(frame: FrameType | None) -> bool:
    """There a rank may wait unseen: for gloo, or for a communicator's address in the store."""
    while frame is not None:
        if frame.f_globals.get("__name__") in _DISTRIBUTED:
            return True
        frame = frame.f_back
    return False


def _if_all_are_fresh(notes: list[Path]) -> list[str] | None:
    notes = [note for note in notes if not note.with_suffix(".finished").exists()]
    try:
        if all(time.time() - note.stat().st_mtime < 3 * _INTERVAL for note in notes):
            return [note.read_text() for note in notes]
    except OSError:
        pass
    return None

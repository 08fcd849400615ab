"""Find the line of the user's program, or of Megatron, that has asked for something."""

import sys
import threading
from types import FrameType

import torch

_NOT_THE_CALLER = (
    "torch.",
    "torch_npu.",
    "megatron_npu.emulator.",
    "megatron_npu.backends.",
    "megatron_npu.rehearsal.device.",
    "contextlib.",
    "threading.",
    "typing_extensions.",  # whose `deprecated` wraps some collectives, as `warnings` does later
    "warnings.",
)


def source_line() -> str:
    """Return `file:line` for this thread. In autograd's, it is where `backward` was called."""
    if line := line_of(sys._getframe()):
        return line
    node = torch._C._current_autograd_node()
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    return f"{line_of(main) or 'an unknown line'} ({node.name() if node else 'autograd'})"


def line_of(frame: FrameType | None) -> str | None:
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None

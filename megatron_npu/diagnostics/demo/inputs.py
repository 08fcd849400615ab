"""Check the demo's settings and read its text.

Nothing here imports torch, so bad input is refused at once.
"""

import importlib
import os
from pathlib import Path

from megatron_npu.errors import OptionError

MIN_BYTES = 2048
MAX_BYTES = 256 << 20


def check_run(steps: int) -> None:
    """Refuse a run that has no steps, or that was started on several ranks."""
    if steps < 1:
        raise OptionError(f"--steps must be at least 1, not {steps}.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise OptionError("The demo trains on one device. Run it without torchrun.")


def read_text(path: Path | None) -> bytes:
    """Return the bytes of a file, or without one Python's own manual, which needs no download."""
    if path is None:
        return _python_manual()
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None
    if not MIN_BYTES <= len(text) <= MAX_BYTES:
        size = "too large" if len(text) > MAX_BYTES else "too small"
        raise OptionError(f"{path} is {size}. The demo takes 2 KiB to 256 MiB of text.")
    return text


def _python_manual() -> bytes:
    topics = importlib.import_module("pydoc_data.topics").topics
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    # The topics repeat each other, which would leak the held-out text into training.
    unique = dict.fromkeys(paragraphs)
    return "\n\n".join(unique).encode()

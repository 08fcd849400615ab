"""Megatron's log records: from the first rank only, and above any progress bar."""

import logging

from tqdm import tqdm

from megatron_npu.log import is_first_rank
from megatron_npu.patching import Patcher


def emit(self: logging.StreamHandler, record: logging.LogRecord) -> None:
    if is_first_rank():
        try:
            tqdm.write(self.format(record), file=self.stream)
            self.flush()
        except Exception:  # logging's rule: a handler never raises
            self.handleError(record)


def patch_logging(patcher: Patcher) -> None:
    patcher.replace(
        "megatron.training.log_handler.CustomHandler.emit",
        emit,
        why="Every rank would print each record",
    )

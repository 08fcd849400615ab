"""What the profiler measures and where it writes, apart from the model's own flags."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_npu.errors import OptionError


@dataclass(frozen=True)
class ProfilerSettings:
    """The `--prof-*` flags.

    Attributes:
        folder: where the profile is written.
        model_name: a label for the profile.
        model_size: a second label, such as "8b". "all" stands for none.
        warm_up: the untimed runs before each measurement.
        repeats: the timed runs for each micro-batch size. The last entry serves all that remain.
        micro_batch_sizes: the sizes to measure.
        micro_batch_limit: this size and larger ones are left out.
    """

    folder: Path
    model_name: str
    model_size: str
    warm_up: int
    repeats: Sequence[int]
    micro_batch_sizes: Sequence[int]
    micro_batch_limit: int | None = None

    @property
    def label(self) -> str:
        return (
            self.model_name if self.model_size == "all" else f"{self.model_name} {self.model_size}"
        )

    def schedule(self) -> list[tuple[int, int]]:
        """Return each micro-batch size to measure, the smallest first, with its timed runs."""
        last, limit = len(self.repeats) - 1, self.micro_batch_limit or math.inf
        runs = {size: self.repeats[min(i, last)] for i, size in enumerate(self.micro_batch_sizes)}
        if min(runs) >= limit:
            raise OptionError("--prof-mbs-limit leaves no size of --prof-mbs-list. Raise it.")
        return [(size, runs[size]) for size in sorted(runs) if size < limit]

"""Read the iterations out of a Megatron log, whatever else is written around them."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from megatron_npu.errors import OptionError

LONGEST_LINE = 16 << 20
_ITERATION = re.compile(r"iteration\s+(\d{1,12})\s*/\s*\d+\s*\|")
# The bar after a value shows that it is whole.
_FIELD = re.compile(
    r"\b(lm\sloss|grad\snorm|number\sof\s(?:skipped|nan)\siterations):\s*([^\s|]+)\s*\|"
)
_RESUMED = re.compile(r"loaded checkpoint from .{0,4096} at iteration (\d{1,12})")
_PLANNED = re.compile(r"iteration\s+\d{1,12}\s*/\s*(\d{1,12})\s*\|")
_EXIT = "[exiting program "  # as --exit-interval and its like have Megatron print
_START = "[before the start of training step]"


@dataclass(frozen=True)
class Step:
    """What a log says about one iteration. A value that its line lacks is None."""

    loss: float | None
    grad_norm: float | None
    skipped: float
    # Megatron 0.16 to 0.19 log a run's second step as the mean of the first two, and a log does
    # not name its release. This is the step's own loss if it is such a mean.
    loss_if_averaged: float | None = field(default=None, repr=False)


@dataclass
class Log:
    """The iterations in one file, which may hold several runs that resume each other."""

    path: Path
    steps: dict[int, Step] = field(default_factory=dict)
    planned: int = 0  # the last iteration that the last run was to reach
    exits_on_purpose: bool = False
    # The rest are sets of iterations.
    repeated: set[int] = field(default_factory=set)  # logged again with other values
    cut: set[int] = field(default_factory=set)  # whose line ends early
    resumed_at: set[int] = field(default_factory=set)  # of the checkpoints that were loaded
    first_of_runs: set[int] = field(default_factory=set)  # the first that each run logged

    def mean_since(self, iteration: int) -> int:
        """Return the iteration after which the steps in this iteration's logged loss begin.

        Megatron logs the mean loss since its last line, or since the run started.
        """
        interval = self.interval or 1
        starts = self.resumed_at | {first - 1 for first in self.first_of_runs if first % interval}
        return max([iteration - interval, *(start for start in starts if start < iteration)])

    @property
    def is_unfinished(self) -> bool:
        """Whether the run stopped before the last line that it was to log, and not by request."""
        last = max(self.steps.keys() | self.cut)
        return last + (self.interval or 1) <= self.planned and not self.exits_on_purpose

    @functools.cached_property
    def interval(self) -> int | None:
        """The usual distance between logged iterations. A run's first is logged out of turn."""
        gaps = [later - earlier for earlier, later in itertools.pairwise(sorted(self.steps))]
        if gaps and (len(gaps) > 1 or min(self.steps) % gaps[0]):
            del gaps[0]
        return collections.Counter(gaps).most_common(1)[0][0] if gaps else None


def read_log(path: Path) -> Log:
    """Parse a Megatron log. Of an iteration that is logged twice, the last line counts."""
    log = Log(path)
    last = first_of_run = None
    for number, line in _lines(path):
        if _START in line:
            last, log.exits_on_purpose = None, False
        log.exits_on_purpose |= _EXIT in line
        if planned := _PLANNED.search(line):
            log.planned = int(planned[1])
        log.resumed_at.update(map(int, _RESUMED.findall(line)))
        # Ranks that write at once put several records on one line.
        _, *parts = _ITERATION.split(line)
        for iteration, text in zip(map(int, parts[::2]), parts[1::2], strict=True):
            fields = _fields(text, f"{path}, line {number}")
            if fields is None:
                log.cut.add(iteration)
                continue
            if last is None or iteration < last:
                first_of_run = iteration
                log.first_of_runs.add(iteration)
            before = log.steps.get(iteration - 1) if first_of_run == iteration - 1 else None
            step = _step(fields, before)
            last = iteration
            if repr(log.steps.get(iteration, step)) != repr(step):  # NaN equals NaN here
                log.repeated.add(iteration)
            log.steps[iteration] = step
    if all(step.loss is None for step in log.steps.values()):
        raise OptionError(
            f"{path} has no whole line like `iteration 10/ 100 | ... | lm loss: 2.5E+00 | ...`. "
            "Megatron prints them on the last rank, so take the last node's output, as plain "
            "UTF-8 text."
        )
    return log


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise OptionError(f"{path}, line {number} is over 16 MiB long. Is it a log?")
                yield number, line
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None


def _fields(text: str, place: str) -> dict[str, float] | None:
    """Return the numbers of one record by name, or None if the record is cut short."""
    fields: dict[str, float] = {}
    for name, value in _FIELD.findall(text):
        try:
            fields.setdefault(" ".join(name.split()), float(value))
        except ValueError:
            raise OptionError(
                f"{place}: {name} is {value[:40]!r}, which is no number. Mend or delete that line."
            ) from None
    return fields if "number of nan iterations" in fields else None


def _step(fields: dict[str, float], first_of_run: Step | None) -> Step:
    # Megatron leaves out a loss that is NaN.
    loss = fields.get("lm loss", math.nan if fields["number of nan iterations"] else None)
    earlier = first_of_run.loss if first_of_run else None
    return Step(
        loss,
        fields.get("grad norm"),
        fields.get("number of skipped iterations", 0),
        2 * loss - earlier if loss is not None and earlier is not None else None,
    )

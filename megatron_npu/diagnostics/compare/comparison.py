"""Compare the logs of two runs, and put the outcome into words."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_npu.diagnostics.compare.differences import Row, Tolerances, line_up
from megatron_npu.diagnostics.compare.logs import Log, read_log

_MOST_LISTED = 5


@dataclass(frozen=True)
class Comparison:
    """Two logs, and a row for each iteration that both have. Log A is the reference."""

    a: Log
    b: Log
    rows: list[Row]

    @property
    def diverging(self) -> list[Row]:
        """The iterations at which the runs differ by more than the tolerances allow."""
        return [row for row in self.rows if row.problems]

    @property
    def stopped_early(self) -> Log | None:
        """The log of a run that broke off while the other went on, if there is one."""
        shorter, longer = sorted((self.a, self.b), key=lambda log: max(log.steps.keys() | log.cut))
        is_behind = max(shorter.steps.keys() | shorter.cut) < max(longer.steps)
        return shorter if is_behind and shorter.is_unfinished else None

    def remarks(self) -> Iterator[str]:
        """Yield a sentence on each log, on what was left out, and on each excused difference."""
        yield from self._remarks_on("A", self.a)
        yield from self._remarks_on("B", self.b)
        for row in self.rows:
            if row.excuse:
                yield f"At iteration {row.iteration} {row.excuse}."

    def verdict(self) -> str:
        """Say where the runs first diverge, or else how closely they agree."""
        if diverging := self.diverging:
            first = diverging[0]
            problems = " and ".join(first.problems)
            return (
                f"The runs first diverge at iteration {first.iteration}: {problems}. "
                f"{len(diverging)} of {len(self.rows)} iterations diverge."
            )
        losses = _largest(row.loss_difference for row in self.rows if not row.excuse)
        norms = _largest(row.grad_norm_difference for row in self.rows)
        end_a, end_b = max(self.a.steps), max(self.b.steps)
        caveat = "" if end_a == end_b else f", but A ends at {end_a} and B at {end_b}"
        return (
            f"The runs agree on all {len(self.rows)} common iterations{caveat}. "
            f"Loss: {losses}. Gradient norm: {norms}."
        )

    def _remarks_on(self, name: str, log: Log) -> Iterator[str]:
        yield f"{name}: {log.path}, iterations {min(log.steps)} to {max(log.steps)}."
        if log.repeated:
            yield f"{name} logs {_listed(log.repeated)} again with other values; the last count."
        if cut := log.cut - log.steps.keys():
            yield f"{name} is cut short at {_listed(cut)}, which is left out."
        if unmatched := log.steps.keys() - log.cut - {row.iteration for row in self.rows}:
            yield f"Only {name} has {_listed(unmatched)}."


def compare_logs(path_a: Path, path_b: Path, tolerances: Tolerances) -> Comparison:
    """Read two Megatron logs, and judge each iteration that both have."""
    a, b = read_log(path_a), read_log(path_b)
    return Comparison(a, b, line_up(a, b, tolerances))


def _listed(iterations: set[int]) -> str:
    if len(iterations) > _MOST_LISTED:
        return f"{len(iterations)} iterations from {min(iterations)} to {max(iterations)}"
    noun = "iterations" if len(iterations) > 1 else "iteration"
    return f"{noun} {', '.join(map(str, sorted(iterations)))}"


def _largest(differences: Iterable[float | None]) -> str:
    finite = [d for d in differences if d is not None and math.isfinite(d)]
    return f"within {max(finite):.3%} on {len(finite)}" if finite else "none to compare"

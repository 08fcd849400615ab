"""Stop at a bad record or, under `--skip-bad-records`, count it."""

import collections
import re
from collections.abc import Iterator
from contextlib import contextmanager

from megatron_npu.errors import DataError

_MOST_CAUSES, _NAMED = 20, 3
_DETAILS = re.compile(r" \(.*?\)|, only \[.*\]")  # in which records with one cause differ


class Skipped:
    """For each cause, how many records were skipped and where the first ones are."""

    def __init__(self, is_allowed: bool) -> None:
        self.is_allowed = is_allowed
        self._counts: collections.Counter[str] = collections.Counter()
        self._places: dict[str, list[str]] = {}

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Go around the work on one record, and blame a DataError on it."""
        try:
            yield
        except DataError as error:
            if not self.is_allowed:
                raise DataError(f"{place}: {error}.") from None
            self._add(_DETAILS.sub("", str(error)).partition(". ")[0][:200], 1, [place])

    def update(self, other: "Skipped") -> None:
        """Add what a worker has skipped."""
        for cause, count in other._counts.items():
            self._add(cause, count, other._places[cause])

    def _add(self, cause: str, count: int, places: list[str]) -> None:
        if cause not in self._counts and len(self._counts) >= _MOST_CAUSES:
            cause = "further causes"
        self._counts[cause] += count
        self._places[cause] = [*self._places.get(cause, ()), *places][:_NAMED]

    def report(self) -> str | None:
        """Return one message on all that was skipped, or None if nothing was."""
        lines = [
            f"\n  {count}: {cause}. First at {'; '.join(self._places[cause])}"
            for cause, count in self._counts.most_common()
        ]
        return (
            f"{self._counts.total()} bad records were skipped:{''.join(lines)}" if lines else None
        )

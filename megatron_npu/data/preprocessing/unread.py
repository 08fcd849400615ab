"""Count the parts of the records that do not reach the dataset, to report each once."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

from megatron_npu.data.preprocessing.fields import EMPTY

_MOST_KEYS = 50  # a corpus may use its keys as data


class Unread:
    """For each key, how many records have a value under it that was not read."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._in_this_record: set[str] = set()
        self._records = 0

    def note_others(
        self, values: Mapping[str, Any], read: Collection[str], where: str = ""
    ) -> None:
        """Note the keys of an object that are not among `read`, and hold anything."""
        for key, value in values.items():
            if key not in read and value not in EMPTY:
                self.note(f"{key[:60]!r}{where}")

    def note(self, part: str) -> None:
        is_new = part not in self._counts and part not in self._in_this_record
        is_full = len(self._counts) + len(self._in_this_record) >= _MOST_KEYS
        self._in_this_record.add("further keys" if is_new and is_full else part)

    def end_record(self) -> None:
        self._counts.update(sorted(self._in_this_record))
        self._in_this_record.clear()
        self._records += 1

    def report(self) -> str | None:
        """Return one message on all that was not read, or None if everything was."""
        lines = [
            f"\n  {part}, in {count} of {self._records} records"
            for part, count in self._counts.most_common()
        ]
        return (
            f"These parts were not read, and are not trained on:{''.join(lines)}" if lines else None
        )

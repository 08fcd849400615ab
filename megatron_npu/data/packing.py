"""Fill sequences with whole conversations, by best fit in the order of decreasing length."""

import bisect
import collections
from typing import Any

import numpy
from numpy.typing import NDArray


class Packs:
    """For each sequence, the numbers of the items that it holds."""

    def __init__(self, items: NDArray[Any], sizes: NDArray[Any], capacity: int) -> None:
        """Items of one size are placed in the order in which they are given."""
        order = numpy.argsort(-sizes.astype(numpy.int64), kind="stable")
        places = _best_fit(sizes[order].tolist(), capacity)
        self._items = items[order][numpy.argsort(places, kind="stable")]
        self._starts = numpy.concatenate([[0], numpy.bincount(places).cumsum()])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> list[int]:
        return self._items[self._starts[number] : self._starts[number + 1]].tolist()


def _best_fit(sizes: list[int], capacity: int) -> NDArray[Any]:
    """Put each item into the fullest sequence that has room, and return the sequences' numbers."""
    with_room: dict[int, list[int]] = collections.defaultdict(list)
    rooms: list[int] = []  # the keys that have a sequence, in order
    places, count = numpy.empty(len(sizes), numpy.int64), 0
    for item, size in enumerate(sizes):
        if (at := bisect.bisect_left(rooms, size)) == len(rooms):
            room, place, count = capacity, count, count + 1
        else:
            room, place = rooms[at], with_room[rooms[at]].pop()
            if not with_room[room]:
                del rooms[at]
        places[item] = place
        if not with_room[room - size]:
            bisect.insort(rooms, room - size)
        with_room[room - size].append(place)
    return places

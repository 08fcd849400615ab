"""Cut the layers into stages so that the costliest one costs least."""

from collections.abc import Callable
from typing import Any

import numpy


def best_split(
    cost: Callable[[int, Any, Any], Any], layers: int, stages: int, longest: int
) -> list[int] | None:
    """Return the number of layers in each stage, or None if every split has an infinite cost.

    A stage has from 1 to `longest` layers. `cost(stage, first, end)` takes arrays, and gives the
    cost of the layers from `first` up to `end`.
    """
    end, length = numpy.ogrid[: layers + 1, 1 : longest + 1]
    first = numpy.maximum(end - length, 0)
    # Dynamic programming: worst[n] is the costliest stage when the stages so far hold n layers.
    worst = numpy.r_[0.0, numpy.full(layers, numpy.inf)]
    lengths = []  # for each stage, its best length for each n
    for stage in range(stages):
        through = numpy.maximum(worst[first], cost(stage, first, end))
        through[length > end] = numpy.inf
        worst = through.min(1)
        # Among equally good lengths, take the one closest to an even split.
        unevenness = numpy.where(
            through == worst[:, None], abs(length - end / (stage + 1)), numpy.inf
        )
        lengths.append(unevenness.argmin(1) + 1)
    if numpy.isinf(worst[-1]):
        return None
    split: list[int] = []
    for best in reversed(lengths):
        split.insert(0, int(best[layers - sum(split)]))
    return split

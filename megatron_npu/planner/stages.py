"""Cut the layers into stages so that the costliest one costs least."""

from collections.abc import Callable
from typing import Any

import numpy


def best_split(
    cost: Callable[[int, Any, Any], Any], layers: int, stages: int, longest: int
) -> list[int] | None:
    """The layers of each stage, from 1 to `longest`, or None if every split has an infinite cost.

    `cost(stage, first, end)` takes arrays, and costs the layers from `first` up to `end`.
    """
    end, length = numpy.ogrid[: layers + 1, 1 : longest + 1]
    first = numpy.maximum(end - length, 0)
    worst, lengths = numpy.r_[0.0, numpy.full(layers, numpy.inf)], []
    for stage in range(stages):
        through = numpy.maximum(worst[first], cost(stage, first, end))
        through[length > end] = numpy.inf
        worst = through.min(1)
        # Of equals, take the evenest.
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

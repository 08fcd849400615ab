"""Cut the layers into stages so that the costliest one costs least."""

from collections.abc import Callable

import numpy
from numpy.typing import NDArray


def best_split(cost: Callable[[int], NDArray[numpy.float64]], stages: int) -> list[int] | None:
    """The layers of each stage, or None if every split has an infinite cost.

    `cost(stage)[i, j]` is that of layers i to j - 1 on that stage. Each stage gets at least one.
    """
    worst, starts = None, []
    for stage in range(stages):
        own = cost(stage)
        if worst is None:
            worst = numpy.r_[0.0, numpy.full(len(own) - 1, numpy.inf)]
            is_empty = numpy.tri(len(own), dtype=bool)
        through = numpy.where(is_empty, numpy.inf, numpy.maximum(worst[:, None], own))
        worst = through.min(0)
        # Of equals, take the evenest.
        ideal = numpy.arange(len(own)) * stage / (stage + 1)
        distance = abs(numpy.arange(len(own))[:, None] - ideal)
        starts.append(numpy.where(through == worst, distance, numpy.inf).argmin(0))
    if worst is None or numpy.isinf(worst[-1]):
        return None
    ends = [len(worst) - 1]
    for start in reversed(starts):
        ends.append(int(start[ends[-1]]))
    return numpy.diff(ends[::-1]).tolist()

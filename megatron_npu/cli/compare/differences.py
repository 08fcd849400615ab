"""Line two logs up, and judge each iteration that both have."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from megatron_npu.cli.compare.logs import Log, Step
from megatron_npu.errors import OptionError

_GRAD_NORM_ROUNDING = 0.001  # Megatron prints three decimals


class Tolerances(NamedTuple):
    loss: float
    grad_norm: float


@dataclass(frozen=True)
class Row:
    iteration: int
    a: Step
    b: Step
    # Relative to A's value, and None where a log has no value.
    loss_difference: float | None
    grad_norm_difference: float | None
    problems: tuple[str, ...]


def line_up(a: Log, b: Log, tolerances: Tolerances) -> list[Row]:
    if a.interval and b.interval and a.interval != b.interval:
        raise OptionError(
            f"{a.path} is logged every {a.interval} iterations and {b.path} every {b.interval}, so "
            "their losses are means over different steps. Run both with one --log-interval."
        )
    if not (common := sorted(a.steps.keys() & b.steps.keys())):
        spans = (f"{log.path} has {min(log.steps)} to {max(log.steps)}" for log in (a, b))
        raise OptionError(f"The logs have no iteration in common: {', and '.join(spans)}.")
    return [
        _row(iteration, a.steps[iteration], b.steps[iteration], tolerances) for iteration in common
    ]


def _row(iteration: int, a: Step, b: Step, tolerances: Tolerances) -> Row:
    loss = _difference(a.loss, b.loss)
    if loss is not None and loss > tolerances.loss:
        readings = itertools.product((a.loss, a.loss_if_averaged), (b.loss, b.loss_if_averaged))
        loss = min(d for d in itertools.starmap(_difference, readings) if d is not None)
    norm = _difference(a.grad_norm, b.grad_norm, _GRAD_NORM_ROUNDING)
    return Row(iteration, a, b, loss, norm, tuple(_problems(a, b, loss, norm, tolerances)))


def _difference(a: float | None, b: float | None, rounding: float = 0.0) -> float | None:
    if a is None or b is None:
        return None
    if not (math.isfinite(a) and math.isfinite(b)):
        return 0.0 if repr(a) == repr(b) else math.inf
    if round(abs(a - b), 12) <= rounding:
        return 0.0
    return abs(a - b) / abs(a) if a else math.inf


def _problems(
    a: Step, b: Step, loss: float | None, norm: float | None, tolerances: Tolerances
) -> Iterator[str]:
    if a.skipped != b.skipped:
        yield f"A skipped {a.skipped:g} steps and B {b.skipped:g}"
        return
    for name, ours, theirs, difference, limit in (
        ("loss", a.loss, b.loss, loss, tolerances.loss),
        ("gradient norm", a.grad_norm, b.grad_norm, norm, tolerances.grad_norm),
    ):
        if (ours is None) != (theirs is None):
            yield f"only {'B' if ours is None else 'A'} logs a {name}"
        elif difference is not None and difference > limit:
            yield f"the {name} is {ours:g} in A and {theirs:g} in B, past the tolerance {limit:g}"

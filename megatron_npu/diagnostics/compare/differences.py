"""Line two logs up, and judge each iteration that both have."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from megatron_npu.diagnostics.compare.logs import Log, Step
from megatron_npu.errors import OptionError

_GRAD_NORM_ROUNDING = 0.001  # Megatron prints three decimals


class Tolerances(NamedTuple):
    """The largest differences that count as agreement, relative to run A's values."""

    loss: float
    grad_norm: float


@dataclass(frozen=True)
class Row:
    """One iteration of both runs. They diverge there if it has `problems`."""

    iteration: int
    a: Step
    b: Step
    # Relative to A's value, and None where a log has no value.
    loss_difference: float | None
    grad_norm_difference: float | None
    problems: tuple[str, ...]
    excuse: str | None  # why the losses may differ


def line_up(a: Log, b: Log, tolerances: Tolerances) -> list[Row]:
    """Return a row for each iteration that both logs have. Refuse logs that are not comparable."""
    if a.interval and b.interval and a.interval != b.interval:
        raise OptionError(
            f"{a.path} is logged every {a.interval} iterations and {b.path} every {b.interval}, so "
            "their losses are means over different steps. Run both with one --log-interval."
        )
    common = sorted(a.steps.keys() & b.steps.keys())
    if not common:
        spans = (f"{log.path} has {min(log.steps)} to {max(log.steps)}" for log in (a, b))
        raise OptionError(f"The logs have no iteration in common: {', and '.join(spans)}.")
    return [_row(iteration, a, b, tolerances) for iteration in common]


def _row(iteration: int, log_a: Log, log_b: Log, tolerances: Tolerances) -> Row:
    a, b = log_a.steps[iteration], log_b.steps[iteration]
    loss = _difference(a.loss, b.loss)
    norm = _difference(a.grad_norm, b.grad_norm, _GRAD_NORM_ROUNDING)
    excuse = None
    if loss is not None and tolerances.loss < loss < math.inf:
        excuse = _excuse(iteration, log_a, log_b, tolerances.loss)
    problems = _problems(a, b, None if excuse else loss, norm, tolerances)
    return Row(iteration, a, b, loss, norm, tuple(problems), excuse)


def _excuse(iteration: int, log_a: Log, log_b: Log, tolerance: float) -> str | None:
    """Return why the logged losses may differ at this iteration even if the runs agree."""
    a, b = log_a.steps[iteration], log_b.steps[iteration]
    for loss_a in (a.loss, a.loss_if_averaged):
        for loss_b in (b.loss, b.loss_if_averaged):
            difference = _difference(loss_a, loss_b)
            if difference is not None and difference <= tolerance:
                return (
                    "the losses agree if one is the mean of two steps, as in Megatron 0.16 to 0.19"
                )
    have_intervals = log_a.interval and log_b.interval
    if have_intervals and log_a.mean_since(iteration) != log_b.mean_since(iteration):
        return "a run resumed between two lines, so the losses are means over different steps"
    return None


def _difference(a: float | None, b: float | None, rounding: float = 0.0) -> float | None:
    """Return the difference relative to `a`. One of at most `rounding` counts as none."""
    if a is None or b is None:
        return None
    if not (math.isfinite(a) and math.isfinite(b)):
        return math.inf
    if round(abs(a - b), 12) <= rounding:
        return 0.0
    return abs(a - b) / abs(a) if a else math.inf


def _problems(
    a: Step, b: Step, loss: float | None, norm: float | None, tolerances: Tolerances
) -> Iterator[str]:
    """Yield, in words, each way in which two steps disagree."""
    if a.skipped != b.skipped:
        yield f"A skipped {a.skipped:g} steps and B {b.skipped:g}"
        return
    if a.skipped and not (a.loss and b.loss and math.isfinite(a.loss + b.loss)):
        return  # both overflowed, which loss scaling expects
    for name, in_a, in_b, difference, limit in (
        ("loss", a.loss, b.loss, loss, tolerances.loss),
        ("gradient norm", a.grad_norm, b.grad_norm, norm, tolerances.grad_norm),
    ):
        if (in_a is None) != (in_b is None):
            yield f"only {'B' if in_a is None else 'A'} logs a {name}"
        elif difference is not None and difference > limit:
            yield f"the {name} is {in_a:g} in A and {in_b:g} in B, past the tolerance {limit:g}"

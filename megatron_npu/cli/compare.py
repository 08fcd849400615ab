"""Compare the loss and gradient norm of two Megatron logs, iteration by iteration."""

import argparse
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from megatron_npu.diagnostics.compare.differences import Row, Tolerances, line_up
from megatron_npu.diagnostics.compare.logs import Log, read_log
from megatron_npu.diagnostics.compare.plot import plot
from megatron_npu.figures import check_plot_path

DIVERGED, BAD_INPUT = 1, 2  # exit codes, as diff has them


def tolerance(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"give a fraction such as 0.01, not {text}")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A.log", help="the reference, say from a GPU")
    parser.add_argument("b", type=Path, metavar="B.log")
    parser.add_argument(
        "--tolerance",
        type=tolerance,
        default=0.01,
        help="the largest difference of the loss, relative to A's (default: 0.01)",
    )
    parser.add_argument(
        "--grad-norm-tolerance",
        type=tolerance,
        default=0.05,
        help="the same for the gradient norm (default: 0.05)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw both runs")


def run(args: argparse.Namespace) -> int:
    if args.plot:
        check_plot_path(args.plot)
    a, b = read_log(args.a), read_log(args.b)
    rows = line_up(a, b, Tolerances(args.tolerance, args.grad_norm_tolerance))
    if args.plot:
        plot(args.plot, a, b, rows)
    _print_table(rows)
    for name, log in (("A", a), ("B", b)):
        print("\n".join(_remarks(name, log, rows)))
    for row in rows:
        if row.excuse:
            print(f"At iteration {row.iteration} {row.excuse}.")
    print(_verdict(a, b, rows))
    return DIVERGED if any(row.problems for row in rows) else 0


def _number(value: float | None, form: str) -> str:
    return f"{'-' if value is None else format(value, form):>13}"


def _print_table(rows: list[Row]) -> None:
    titles = ("loss A", "loss B", "difference", "grad norm A", "grad norm B", "difference")
    print("iteration" + "".join(f"{title:>13}" for title in titles))
    for row in rows:
        cells = (
            *(_number(step.loss, ".6f") for step in (row.a, row.b)),
            _number(row.loss_difference, ".3%"),
            *(_number(step.grad_norm, ".3f") for step in (row.a, row.b)),
            _number(row.grad_norm_difference, ".3%"),
        )
        print(f"{row.iteration:9}{''.join(cells)}{'  <' if row.problems else ''}")


def _remarks(name: str, log: Log, rows: list[Row]) -> Iterator[str]:
    yield f"{name}: {log.path}, iterations {min(log.steps)} to {max(log.steps)}."
    if log.repeated:
        yield f"{name} logs {_listed(log.repeated)} again with other values; the last count."
    if cut := log.cut - log.steps.keys():
        yield f"{name} is cut short at {_listed(cut)}, which is left out."
    if unmatched := log.steps.keys() - log.cut - {row.iteration for row in rows}:
        yield f"Only {name} has {_listed(unmatched)}."


def _listed(iterations: set[int]) -> str:
    if len(iterations) > 5:
        return f"{len(iterations)} iterations from {min(iterations)} to {max(iterations)}"
    return f"iteration{'s' * (len(iterations) > 1)} {', '.join(map(str, sorted(iterations)))}"


def _verdict(a: Log, b: Log, rows: list[Row]) -> str:
    if diverging := [row for row in rows if row.problems]:
        iteration, problems = diverging[0].iteration, " and ".join(diverging[0].problems)
        return (
            f"The runs first diverge at iteration {iteration}: {problems}. "
            f"{len(diverging)} of {len(rows)} iterations diverge."
        )
    losses = _largest(row.loss_difference for row in rows if not row.excuse)
    norms = _largest(row.grad_norm_difference for row in rows)
    ends = max(a.steps), max(b.steps)
    caveat = "" if ends[0] == ends[1] else f", but A ends at {ends[0]} and B at {ends[1]}"
    return (
        f"The runs agree on all {len(rows)} common iterations{caveat}. "
        f"Loss: {losses}. Gradient norm: {norms}."
    )


def _largest(differences: Iterable[float | None]) -> str:
    finite = [d for d in differences if d is not None and math.isfinite(d)]
    return f"within {max(finite):.3%} on {len(finite)}" if finite else "none to compare"

"""Compare the loss and gradient norm of two Megatron logs, iteration by iteration."""

import argparse
import math
from pathlib import Path

from megatron_npu.diagnostics.compare.comparison import compare_logs
from megatron_npu.diagnostics.compare.differences import Row, Tolerances
from megatron_npu.diagnostics.compare.plot import plot
from megatron_npu.figures import check_plot_path

# The exit statuses are those of `diff`.
DIVERGED = 1
BAD_INPUT = 2


def tolerance(text: str) -> float:
    value = float(text)
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"give a fraction such as 0.01, not {text}")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A.log", help="the reference run, say on a GPU")
    parser.add_argument("b", type=Path, metavar="B.log", help="the run to check")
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
        help="the largest difference of the gradient norm, relative to A's (default: 0.05)",
    )
    parser.add_argument(
        "--allow-unfinished",
        action="store_true",
        help="accept a run that stops before the other and before its own last iteration",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE.png",
        help="draw both runs into a .png, .pdf or .svg file",
    )


def run(args: argparse.Namespace) -> int:
    if args.plot:
        check_plot_path(args.plot)
    comparison = compare_logs(args.a, args.b, Tolerances(args.tolerance, args.grad_norm_tolerance))
    if args.plot:
        plot(comparison, args.plot)
    _print_table(comparison.rows)
    for remark in comparison.remarks():
        print(remark)
    print(comparison.verdict())
    if (log := comparison.stopped_early) and not args.allow_unfinished:
        print(
            f"{log.path} stops at iteration {max(log.steps)} of {log.planned}, so this comparison "
            "fails. If that is expected, pass --allow-unfinished."
        )
        return DIVERGED
    return DIVERGED if comparison.diverging else 0


def _number(value: float | None, form: str) -> str:
    return f"{'-' if value is None else format(value, form):>13}"


def _print_table(rows: list[Row]) -> None:
    titles = ("loss A", "loss B", "difference", "grad norm A", "grad norm B", "difference")
    print("iteration" + "".join(f"{title:>13}" for title in titles))
    for row in rows:
        cells = (
            _number(row.a.loss, ".6f"),
            _number(row.b.loss, ".6f"),
            _number(row.loss_difference, ".3%"),
            _number(row.a.grad_norm, ".3f"),
            _number(row.b.grad_norm, ".3f"),
            _number(row.grad_norm_difference, ".3%"),
        )
        print(f"{row.iteration:9}{''.join(cells)}{'  <' if row.problems else ''}")

"""Draw two runs, with their differences below."""

import math
from pathlib import Path

from megatron_npu.diagnostics.compare.comparison import Comparison
from megatron_npu.figures import save_figure


def plot(comparison: Comparison, path: Path) -> None:
    """Save a figure of both runs' loss and gradient norm, with the first divergence marked."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(11, 6), layout="constrained")
    columns = figure.subplots(2, 2, sharex=True, height_ratios=(2, 1)).T
    rows, diverging = comparison.rows, comparison.diverging
    first = diverging[0].iteration if diverging else None
    for (top, bottom), quantity in zip(columns, ("loss", "grad_norm"), strict=True):
        for name, log, style in (("A", comparison.a, "-"), ("B", comparison.b, "--")):
            iterations = sorted(log.steps)
            values = [_drawable(getattr(log.steps[i], quantity)) for i in iterations]
            top.plot(iterations, values, style, label=f"{name}: {log.path}")
        differences = [_drawable(getattr(row, f"{quantity}_difference")) for row in rows]
        bottom.plot([row.iteration for row in rows], differences, color="black")
        if first is not None:
            for axes in (top, bottom):
                axes.axvline(first, color="red", linestyle=":", label=f"first divergence: {first}")
        top.set_ylabel(quantity.replace("_", " "))
        bottom.set(xlabel="iteration", ylabel="relative difference")
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
        bottom.yaxis.set_major_formatter(PercentFormatter(1))
    for label in columns[0][0].legend().get_texts():
        label.set_parse_math(False)  # a file's name is text
    save_figure(figure, path)


def _drawable(value: float | None) -> float:
    return value if value is not None and math.isfinite(value) else math.nan

"""Run every benchmark, and redraw the manual's chart: `make bench`."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import (
    attention,
    chats,
    convert,
    count,
    dense,
    growth,
    loss,
    moe,
    preprocess,
    sharding,
    start_up,
)
from benchmarks.sides import OURS, parse_runs

CHART = Path(__file__).parents[1] / "docs" / "measurements.png"


def draw(panels):
    """Draw a bar chart for each panel, which maps the name of a side to its figure."""
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(2, 3).flat, panels.items(), strict=False):
        colours = ["#c7000b" if name == OURS else "#9aa0a6" for name in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(
            bars, fmt=lambda x: f"{x:.2f}" if x % 1 and x < 50 else f"{x:.0f}", padding=3
        )
        axes.set(title=title, xticks=[], xlim=(0, 1.25 * max(values.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.axes[-1].axis("off")
    figure.axes[-1].text(-0.3, 0.5, "Less is better.\nNothing here ran on an NPU.", va="center")
    figure.savefig(CHART, dpi=90)


def main():
    runs = parse_runs(__doc__)
    counts, times, head = count.measure(), dense.measure(runs), loss.measure()
    draw(
        {
            "Operations (emulator)": {name: row[0] for name, row in counts.items()},
            "Host syncs (emulator)": {name: row[1] for name, row in counts.items()},
            "Loss, MiB (CPU)": head,
            "Step, seconds (CPU)": {name: row.seconds for name, row in times.items()},
            "Peak memory, MB (CPU)": {name: row.megabytes for name, row in times.items()},
        }
    )
    start_up.measure()
    growth.measure()
    moe.measure(runs)
    attention.measure()
    sharding.measure()
    preprocess.measure()
    chats.measure()
    convert.measure()


if __name__ == "__main__":
    main()

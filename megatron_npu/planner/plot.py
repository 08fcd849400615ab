"""Draw a plan's pipeline timeline, and the memory of its stages."""

from typing import TYPE_CHECKING

from megatron_npu.planner.cost import Plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure_of(plan: Plan, limit: float) -> "Figure":
    """Draw each pipeline rank's passes over time, and its peak memory against `limit` bytes."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    ranks = range(plan.layout.pp)
    figure = Figure(figsize=(13, min(2 + 0.4 * len(ranks), 14)), layout="constrained")
    timeline, memory = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    for rank, passes in enumerate(plan.timeline):
        bars = {
            ("forward", "#4c78a8"): [(p.start, p.end - p.start) for p in passes if p.is_forward],
            ("backward", "#59a14f"): [
                (p.start, p.end - p.start) for p in passes if not p.is_forward
            ],
            ("gradient sums and update", "#bab0ac"): [
                (passes[-1].end, plan.step_seconds - passes[-1].end)
            ],
        }
        for (name, colour), spans in bars.items():
            timeline.broken_barh(
                spans,
                (rank - 0.4, 0.8),
                label=name if rank == 0 else None,
                color=colour,
                edgecolor="white",
                linewidth=0.3 if len(spans) < 200 else 0,  # the edges would hide narrow bars
            )
    timeline.set(xlabel="seconds, predicted", ylabel="pipeline rank", xlim=(0, plan.step_seconds))
    timeline.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    timeline.invert_yaxis()
    memory.barh(ranks, [size / 2**30 for size in plan.memory], color="#f28e2b")
    memory.axvline(limit / 2**30, color="black", linestyle=":", label="memory limit")
    memory.set(xlabel="peak GiB")
    figure.legend(loc="outside upper center", ncols=4)
    return figure

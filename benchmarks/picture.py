"""Draws the results of the benchmarks."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Curves = Mapping[str, Mapping[float, float]]  # For each label, the y at each x.


def draw(ratios: Mapping[str, Mapping[str, float]], labels: Mapping[str, str], title: str, path: str) -> None:
    """Save the chart. `ratios` has each peer's time over ours, by row, and `labels` has the peers' names."""
    figure = Figure(figsize=(7.5, 1.4 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for (peer, label), marker in zip(labels.items(), "os^D", strict=False):
        if points := [(row[peer], height) for height, row in enumerate(ratios.values()) if peer in row]:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=label.strip("`"), zorder=3)
    axes.axvline(1, color="grey")
    axes.set(xscale="log", xlabel="the peer's time over portalazy's", title=title)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def draw_against_size(times: Curves, title: str, path: str) -> None:
    """Save a chart of each contender's seconds, by the number of points."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    _plot_times(figure.subplots(), times, "points in each cloud", title)
    figure.savefig(path, dpi=90)


def draw_against_tolerance(errors: Curves, times: Curves, by_size: Curves, title: str, path: str) -> None:
    """Save three charts: the errors and the seconds by the tolerance, and the seconds by the number of points."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    _plot(left, errors, xlabel="tolerance", ylabel="measured error")
    asked = sorted({tolerance for curve in errors.values() for tolerance in curve})
    left.plot(asked, asked, "--", color="grey", label="the tolerance")
    left.legend(frameon=False)
    _plot_times(middle, times, "tolerance", "")
    middle.get_legend().remove()
    left.invert_xaxis()
    middle.invert_xaxis()
    _plot_times(right, by_size, "points in each cloud", "")
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def _plot_times(axes: Axes, times: Curves, xlabel: str, title: str) -> None:
    _plot(axes, times, xlabel=xlabel, ylabel="seconds", title=title)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)


def _plot(axes: Axes, curves: Curves, **labels: str) -> None:
    for (label, curve), marker in zip(curves.items(), "os^D", strict=False):
        axes.loglog(list(curve), list(curve.values()), marker=marker, markersize=4, label=label)
    axes.set(**labels)
    axes.grid(alpha=0.3)

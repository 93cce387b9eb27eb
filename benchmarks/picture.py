"""Draws the results of the benchmarks."""

from collections.abc import Mapping

from matplotlib.figure import Figure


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


def draw_against_size(times: Mapping[str, Mapping[int, float]], title: str, path: str) -> None:
    """Save a chart of each contender's seconds, by the number of points."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for (label, by_size), marker in zip(times.items(), "os^D", strict=False):
        axes.loglog(list(by_size), list(by_size.values()), marker=marker, markersize=4, label=label)
    axes.set(xlabel="points in each cloud", ylabel="seconds", title=title)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=90)

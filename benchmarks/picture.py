"""Draws the table of benchmarks."""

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

"""Move a disc of points onto a flower at the least cost, by entropic optimal transport.

Sinkhorn's iterations run on logarithms, so a small blur underflows nothing. The (M, N) plan is never stored.

    python examples/sinkhorn_transport.py transport.png
"""

import argparse
import math

import torch
from matplotlib.figure import Figure

from portalazy.torch import Vi, Vj


def sinkhorn(x, y, blur, steps):
    """The logarithm of the plan between equal weights on `x` and on `y`, as a lazy (M, N) matrix."""
    cost_ij, log_weight = Vi(x).sqdist(Vj(y)) / 2, -math.log(len(x) * len(y))
    g = torch.zeros(len(y), 1)
    # The temperature falls during the first half: at a high one the iteration converges quickly, and gives the next one
    # a good start.
    for step in range(steps):
        epsilon = blur ** (2 * min(1, 2 * step / steps))
        f = -epsilon * (((Vj(g) - cost_ij) / epsilon).logsumexp(dim=1) - math.log(len(y)))
        g = -epsilon * (((Vi(f) - cost_ij) / epsilon).logsumexp(dim=0) - math.log(len(x)))
    return (Vi(f) + Vj(g) - cost_ij) / epsilon + log_weight


def disc_and_flower(count):
    """Two clouds (count, 2). The disc is laid out as a sunflower's seeds are, evenly, and the flower is random."""
    seeds = torch.arange(count) + 0.5
    disc = torch.polar((seeds / count).sqrt(), seeds * math.pi * (3 - math.sqrt(5)))
    square = torch.view_as_complex(2.6 * torch.rand(8 * count, 2) - 1.3)
    flower = square[(square.abs() > 0.35) & (square.abs() < 0.95 + 0.35 * (5 * square.angle()).sin())][:count]
    return torch.view_as_real(disc), torch.view_as_real(flower)


def draw(path, x, destinations):
    figure = Figure(figsize=(9, 2.3), layout="constrained")
    colours = torch.atan2(*x.T).abs()
    for axes, time in zip(figure.subplots(1, 4), (0, 1 / 3, 2 / 3, 1), strict=True):
        axes.scatter(*x.lerp(destinations, time).T, c=colours, s=3.5, linewidths=0, cmap="turbo")
        axes.set(xlim=(-1.35, 1.35), ylim=(-1.3, 1.4), aspect=1)
        axes.set_axis_off()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", help="the file to draw in")
    parser.add_argument("--points", type=int, default=4000, help="on each side")
    parser.add_argument("--blur", type=float, default=0.025)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    torch.manual_seed(0)
    x, y = disc_and_flower(options.points)
    log_plan_ij = sinkhorn(x, y, options.blur, options.steps)
    plan_ij = log_plan_ij.exp()
    # The last step made the columns add up exactly, so it is the rows that tell how far the iterations got.
    print(f"misplaced mass: {(plan_ij.sum(dim=1) - 1 / len(x)).abs().sum():.5f}")
    print(f"mean squared move: {(plan_ij * Vi(x).sqdist(Vj(y))).sum(dim=1).sum():.4f}")
    draw(options.picture, x, log_plan_ij.sumsoftmaxweight(Vj(y), dim=1))


if __name__ == "__main__":
    main()

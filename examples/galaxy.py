"""Simulate a disc galaxy, in which every star pulls on every other. The cold disc grows spiral arms by itself.

Gravity is one formula over all pairs, and none of its terms can be left out. Under `portalazy.tolerance`, a large call
approximates the pull of far stars, so that its time grows with the number of stars and not with its square.

    python examples/galaxy.py galaxy.png
"""

import argparse
import math

import torch
from matplotlib.figure import Figure

import portalazy
from portalazy.torch import Vi, Vj

# The disc's mass, its scale length and the gravitational constant are all 1.
HALO_MASS, HALO_RADIUS, THICKNESS, SOFTENING, DISPERSION, TIME_STEP = 2.0, 2.0, 0.1, 0.1, 0.17, 0.15
SHOWN = 5  # Half the side of the square that is drawn.


def pull_of_stars(x, stars):
    """The acceleration at the points x, from stars that share the disc's mass. Softening keeps close pairs finite."""
    r_ij = Vj(stars) - Vi(x)
    return (r_ij * ((r_ij**2).sum(-1) + SOFTENING**2).rsqrt() ** 3).sum(dim=1) / len(stars)


def accelerations(x):
    """The stars' pull, and that of a fixed halo of dark matter, which is a Plummer sphere."""
    return pull_of_stars(x, x) - HALO_MASS * x / (x.square().sum(1, keepdim=True) + HALO_RADIUS**2) ** 1.5


def energy(x, v):
    by_stars = (Vi(x).sqdist(Vj(x)) + SOFTENING**2).rsqrt().sum(dim=1)[:, 0] / (2 * len(x))
    by_halo = HALO_MASS * (x.square().sum(1) + HALO_RADIUS**2).rsqrt()
    return float((v.square().sum(1) / 2 - by_stars - by_halo).mean())


def disc(stars):
    """Positions and velocities in an exponential disc, whose orbits are more nearly circular further out."""
    radius, angle = torch.empty(2, stars, 1).exponential_().sum(0), 2 * math.pi * torch.rand(stars, 1)
    outward = torch.cat((angle.cos(), angle.sin(), torch.zeros_like(angle)), 1)
    forward = torch.cat((-angle.sin(), angle.cos(), torch.zeros_like(angle)), 1)
    x = radius * outward + torch.randn(stars, 1) * torch.tensor([0, 0, THICKNESS])
    inward_pull = -(accelerations(x) * outward).sum(1, keepdim=True)
    speed = (radius * inward_pull).relu().sqrt()
    return x, speed * forward + DISPERSION * (-radius / 2).exp() * torch.randn(stars, 3)


def simulate(x, v, steps):
    """Leapfrog. Returns the last positions and velocities."""
    pull = accelerations(x)
    for _ in range(steps):
        v = v + TIME_STEP / 2 * pull
        x = x + TIME_STEP * v
        pull = accelerations(x)
        v = v + TIME_STEP / 2 * pull
    return x, v


def draw(path, snapshots):
    figure = Figure(figsize=(7.5, 2.8), layout="constrained")
    for axes, (step, x) in zip(figure.subplots(1, len(snapshots)), snapshots.items(), strict=True):
        counts = torch.histogramdd(x[:, [1, 0]], bins=150, range=[-SHOWN, SHOWN] * 2).hist
        axes.imshow((counts * 1e5 / len(x)).log1p().numpy(), cmap="magma", origin="lower", vmax=5.5)
        axes.set(title=f"{len(x):,} stars" if step == 0 else f"after {step} steps", xticks=[], yticks=[])
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", help="the file to draw in")
    parser.add_argument("--stars", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tolerance", type=float, default=1e-2, help="0 computes every pair")
    options = parser.parse_args()

    torch.manual_seed(0)
    with portalazy.tolerance(options.tolerance):
        x, v = disc(options.stars)
        snapshots, half = {0: x}, options.steps // 2
        before = energy(x, v)
        for first, last in ((0, half), (half, options.steps)):
            x, v = simulate(x, v, last - first)
            snapshots[last] = x
        after, pull = energy(x, v), pull_of_stars(x, x)
    with portalazy.tolerance(0):
        exact = pull_of_stars(x[:500], x)
    print(f"energy of a unit of mass: {before:.4f} at first, and {after:.4f} at last")
    print(f"relative error of the last forces on 500 stars: {(pull[:500] - exact).norm() / exact.norm():.6f}")
    draw(options.picture, snapshots)


if __name__ == "__main__":
    main()

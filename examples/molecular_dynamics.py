"""Simulate Lennard-Jones atoms in a periodic square. A cold, thin layer tears into clusters, and keeps its energy.

The energy is a formula over all pairs, and autograd gives the forces. There is no list of neighbours to keep: from
about 10,000 atoms on, each call skips the pairs beyond the cut-off by itself. A histogram of the same distances
gives the radial distribution function, with a peak for each shell of neighbours.

    python examples/molecular_dynamics.py atoms.png
"""

import argparse
import math

import torch
from matplotlib.figure import Figure

from portalazy.torch import Vi, Vj

DENSITY, TEMPERATURE, CUTOFF, TIME_STEP = 0.5, 0.1, 2.5, 0.005
SHOWN = 70  # The side of the corner that is drawn.
REACH, BINS = 5.0, 200  # Of the radial distribution function.


def potential(squared_distance):
    sixth = (1 / squared_distance) ** 3
    return 4 * sixth * (sixth - 1)


def squared_distances(x, side):
    """A lazy (N, N) matrix."""
    r_ij = Vi(x) - Vj(x)
    r_ij = r_ij - side * (r_ij / side).round()  # To the nearest image.
    return (r_ij**2).sum(-1)


def radial_distribution(x, side):
    """The middle of each ring around an atom, and the density there over that of the whole square."""
    D_ij = squared_distances(x, side)
    counts, edges = D_ij.sqrt().masked(D_ij > 0).histogram(BINS, range=(0, REACH))
    if_uniform = len(x) * (len(x) - 1) * math.pi * edges.square().diff() / side**2
    return (edges[:-1] + edges[1:]) / 2, counts / if_uniform


def pair_energies(x, side):
    """The potential is shifted to 0 at the cut-off, so that crossing it changes no energy."""
    D_ij = squared_distances(x, side)
    return (potential(D_ij) - potential(CUTOFF**2)).masked((D_ij > 0) & (D_ij < CUTOFF**2))


def energies_and_forces(x, side):
    x = x.detach().requires_grad_()
    energies = pair_energies(x, side).sum(dim=1)[:, 0] / 2
    return energies.detach(), -torch.autograd.grad(energies.sum(), x)[0]


def simulate(x, v, side, steps):
    """Velocity Verlet. Returns the last positions and energies, and each step's mean potential and kinetic energy."""
    energies, forces = energies_and_forces(x, side)
    history = [(energies.mean(), v.square().sum(1).mean() / 2)]
    for _ in range(steps):
        v = v + TIME_STEP / 2 * forces
        x = (x + TIME_STEP * v) % side
        energies, forces = energies_and_forces(x, side)
        v = v + TIME_STEP / 2 * forces
        history.append((energies.mean(), v.square().sum(1).mean() / 2))
    return x, energies, torch.tensor(history)


def draw(path, x, energies, history, radii, densities):
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    is_shown = (x < SHOWN).all(1)
    left.scatter(*x[is_shown].T, c=energies[is_shown], s=7, linewidths=0, cmap="plasma")
    left.set(title=f"{int(is_shown.sum()):,} of {len(x):,} atoms, by energy", xticks=[], yticks=[], aspect=1)
    left.margins(0)
    for label, values in (("kinetic", history[:, 1]), ("total", history.sum(1)), ("potential", history[:, 0])):
        middle.plot(values, label=label)
    middle.set(title="Energy of an atom", xlabel="step")
    middle.legend(frameon=False)
    right.axhline(1, color="0.8", linewidth=1)
    right.plot(radii, densities)
    right.set(title="Radial distribution function", xlabel="distance", xlim=(0, REACH), ylim=0)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", help="the file to draw in")
    parser.add_argument("--across", type=int, default=160, help="atoms along each side at the start")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()

    torch.manual_seed(0)
    spacing = DENSITY**-0.5
    x = spacing * torch.cartesian_prod(*[torch.arange(options.across)] * 2)
    v = math.sqrt(TEMPERATURE) * torch.randn_like(x)
    side = spacing * options.across
    x, energies, history = simulate(x, v - v.mean(0), side, options.steps)
    radii, densities = radial_distribution(x, side)
    total = history.sum(1)
    print(f"potential energy of an atom: {history[0, 0]:.4f} at first, and {history[-1, 0]:.4f} at last")
    print(f"largest change of its total energy: {(total - total[0]).abs().max():.6f}")
    print(f"the first shell of neighbours is at {radii[densities.argmax()]:.3f}")
    draw(options.picture, x, energies, history, radii, densities)


if __name__ == "__main__":
    main()

"""Find the rigid motion between two scans of one surface, which share no point, by minimising their Chamfer distance.

Each step takes the nearest point both ways, with its gradient. The formula is over all pairs, and the calls skip nearly
all of them by themselves.

    python examples/registration.py knots.png
"""

import argparse
import math

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from portalazy.torch import Vi, Vj

NOISE, SHOWN = 0.005, 6000
TURN, SHIFT = torch.tensor([0.3, -0.25, 0.45]), torch.tensor([0.5, -0.4, 0.3])


def scan(count):
    """Noisy random points (count, 3) on a tube around a trefoil knot."""
    t = math.tau * torch.rand(count)
    centres = torch.stack([t.sin() + 2 * (2 * t).sin(), t.cos() - 2 * (2 * t).cos(), -(3 * t).sin()], 1)
    tangents = torch.stack([t.cos() + 4 * (2 * t).cos(), 4 * (2 * t).sin() - t.sin(), -3 * (3 * t).cos()], 1)
    normals = F.normalize(torch.linalg.cross(tangents, torch.randn(count, 3)))
    return centres + 0.3 * normals + NOISE * torch.randn(count, 3)


def rotation(turn):
    """The matrix that turns about this vector, by its length."""
    return torch.linalg.cross(torch.eye(3), turn[None]).matrix_exp()


def chamfer(x, y):
    D_ij = Vi(x).sqdist(Vj(y))
    return (D_ij.min(dim=1).mean() + D_ij.min(dim=0).mean()) / 2


def register(x, y, steps):
    """The turn and the shift that move `x` onto `y`, and the root mean square distance at each try."""
    turn, shift = (torch.zeros(3, requires_grad=True) for _ in range(2))
    optimiser, history = torch.optim.LBFGS([turn, shift], max_iter=steps, line_search_fn="strong_wolfe"), []

    def loss():
        optimiser.zero_grad()
        value = chamfer(x @ rotation(turn).T + shift, y)
        value.backward()
        history.append(value.item() ** 0.5)
        return value

    optimiser.step(loss)
    return turn.detach(), shift.detach(), history


def draw(path, x, moved, y, history):
    figure = Figure(figsize=(8.4, 2.9), layout="constrained")
    *views, right = figure.subplots(1, 3)
    for axes, source, title in zip(views, (x, moved), (f"Two scans of {len(x):,} points", "Registered"), strict=True):
        for cloud in (y, source):
            axes.plot(*cloud[:SHOWN, :2].T, ".", markersize=1.5, markeredgewidth=0)
        axes.set(title=title, xticks=[], yticks=[], aspect=1)
    right.semilogy(history, color="tab:green")
    right.set(title="Distance to the nearest point", xlabel="evaluation")
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", help="the file to draw in")
    parser.add_argument("--points", type=int, default=300_000, help="in each scan")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    torch.manual_seed(0)
    x, y = scan(options.points), scan(options.points) @ rotation(TURN).T + SHIFT
    turn, shift, history = register(x, y, options.steps)
    print(f"distance to the nearest point: {history[0]:.4f} at first, and {history[-1]:.4f} at last")
    print(f"error of the turn: {(turn - TURN).norm().rad2deg():.4f} degrees, of {TURN.norm().rad2deg():.0f}")
    print(f"error of the shift: {(shift - SHIFT).norm():.5f}")
    draw(options.picture, x, x @ rotation(turn).T + shift, y, history)


if __name__ == "__main__":
    main()

"""Learn a distance under which points of one class are neighbours.

Only the first coordinate tells the classes apart, and the others are larger. A small network scores every pair of
points, and neighbourhood components analysis trains it. No (N, N) array exists, in the forward or the backward pass.

    python examples/learned_distance.py [picture.png] --points 2000 --steps 100
"""

import argparse

import torch
from torch import nn

from portalazy.torch import LazyTensor, Vi, Vj

CLASSES, DIMENSIONS = 4, 6


def sample(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.arange(count) % CLASSES
    points = 2 * torch.randn(count, DIMENSIONS)
    points[:, 0] = labels + 0.15 * torch.randn(count)
    return points, labels


def distances(network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> LazyTensor:
    distance: LazyTensor = network((Vi(x) - Vj(y)).abs())
    return distance


def train(points: int, steps: int) -> tuple[list[float], float]:
    """The loss at each step, and then the accuracy of the nearest neighbour on new points."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(DIMENSIONS, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    (x, x_labels), (y, y_labels) = sample(points), sample(points)
    same_ij = Vi(x_labels[:, None]) == Vj(y_labels[:, None])

    losses = []
    for _ in range(steps):
        # The chance that a neighbour, drawn with the weights exp(-distance), has the right class.
        chance = (-distances(network, x, y)).sumsoftmaxweight(same_ij, dim=1)
        loss = -chance.log().mean()
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())

    new, new_labels = sample(points)
    nearest = distances(network, new, y).argmin(dim=1)[:, 0]
    return losses, (y_labels[nearest] == new_labels).float().mean().item()


def draw(path: str, losses: list[float]) -> None:
    from matplotlib.figure import Figure  # Only a picture needs it.

    figure = Figure(figsize=(4.5, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(losses)
    axes.set(title="Loss of a neighbour's vote", xlabel="step")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", nargs="?", help="a file to draw in")
    parser.add_argument("--points", type=int, default=2000, help="on each side")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    losses, accuracy = train(options.points, options.steps)
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    print(f"nearest-neighbour accuracy: {accuracy:.3f}")
    if options.picture:
        draw(options.picture, losses)


if __name__ == "__main__":
    main()

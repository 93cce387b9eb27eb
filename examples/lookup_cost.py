"""Learn a table of costs between labels, on top of a distance between points.

Each point has a position and a label. The cost of a pair is its squared distance plus `table[label_i, label_j]`, and
we see only each source's soft minimum over the targets. The pairs are never stored.
"""

import argparse

import torch

from portalazy.torch import Vi, Vj


def soft_minima(table, x, y, x_labels, y_labels):
    cost = Vi(x).sqdist(Vj(y)) + table[Vi(x_labels), Vj(y_labels)]
    return -(-cost).logsumexp(dim=1)


def train(points, labels=8, steps=100):
    """Give the mean squared error at each step."""
    torch.manual_seed(0)
    x, y = 3 * torch.randn(points, 2), 3 * torch.randn(points, 2)
    clouds = (x, y, *torch.randint(labels, (2, points, 1)))
    observed = soft_minima(2 * torch.rand(labels, labels), *clouds)

    table = torch.zeros(labels, labels, requires_grad=True)
    optimiser = torch.optim.Adam([table], lr=0.05)
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = (soft_minima(table, *clouds) - observed).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=10_000, help="points on each side")
    history = train(parser.parse_args().points)
    print(f"loss: {history[0]:.6f} -> {history[-1]:.6f}")

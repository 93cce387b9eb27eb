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
    """Returns the mean squared error at each step, the true table and the learned one."""
    torch.manual_seed(0)
    x, y = 3 * torch.randn(points, 2), 3 * torch.randn(points, 2)
    clouds = (x, y, *torch.randint(labels, (2, points, 1)))
    truth = 2 * torch.rand(labels, labels)
    observed = soft_minima(truth, *clouds)

    table = torch.zeros(labels, labels, requires_grad=True)
    optimiser = torch.optim.Adam([table], lr=0.05)
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = (soft_minima(table, *clouds) - observed).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses, truth, table.detach()


def draw(path, losses, truth, learned):
    from matplotlib.figure import Figure  # Only a picture needs it.

    figure = Figure(figsize=(7.5, 2.5), layout="constrained")
    *panels, curve = figure.subplots(1, 3)
    for axes, title, table in zip(panels, ("True costs", "Learned costs"), (truth, learned), strict=True):
        axes.imshow(table.numpy(), vmin=0, vmax=2)
        axes.set(title=title, xticks=[], yticks=[])
    curve.semilogy(losses)
    curve.set(title="Mean squared error", xlabel="step")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", help="a file to draw in")
    parser.add_argument("--points", type=int, default=10_000, help="points on each side")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    history, *tables = train(options.points, steps=options.steps)
    print(f"loss: {history[0]:.6f} -> {history[-1]:.6f}")
    if options.picture:
        draw(options.picture, history, *tables)

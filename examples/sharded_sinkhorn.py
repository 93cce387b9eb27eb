"""Entropic optimal transport between two clouds that no single process holds, and a gradient step on its cost.

Each rank has a shard of both clouds. The only changes from one process are `group=` and the sums over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/sharded_sinkhorn.py [shards.png]
"""

import argparse
import math
import os

import torch
import torch.distributed as dist

from portalazy.torch import Vi, Vj


def total(value, group):
    """The sum of a number over the ranks."""
    value = value.detach().clone()
    if group is not None:
        dist.all_reduce(value, group=group)
    return value.item()


def sinkhorn(x, y, blur, steps, group):
    """This rank's part of the transport cost between uniform weights on `x` and `y`, and its rows' error in mass."""
    m, n = (total(torch.tensor(len(cloud), device=cloud.device), group) for cloud in (x, y))

    def potential(cost_ij, other, dim, epsilon):
        return -epsilon * (((other - cost_ij) / epsilon).logsumexp(dim=dim, group=group) - math.log((m, n)[dim]))

    fixed_ij, g = Vi(x.detach()).sqdist(Vj(y)) / 2, y.new_zeros(len(y), 1)
    for step in range(steps):
        epsilon = blur ** (2 * min(1, 2 * (step + 1) / steps))  # The temperature falls during the first half.
        f = potential(fixed_ij, Vj(g), 1, epsilon)
        g = potential(fixed_ij, Vi(f), 0, epsilon)
    # At the optimum the potentials' own derivatives cancel, so only this last update needs a graph.
    last = potential(Vi(x).sqdist(Vj(y)) / 2, Vj(g), 1, epsilon)
    misplaced = (((f - last.detach()) / epsilon).exp() - 1).abs().sum() / m
    return last.sum() / m + g.sum() / n, misplaced


def clouds(points, rank, ranks):
    """A rank's shards of a square and of a ring. A point follows from its index, so any split gives the same."""
    index = torch.arange(rank * points // ranks, (rank + 1) * points // ranks, dtype=torch.float64)
    u, v = (index + 0.5) / points, index * (math.sqrt(5) - 1) / 2 % 1
    ring = torch.view_as_real(torch.polar((0.5 + u / 2).sqrt(), 2 * math.pi * v))
    return torch.stack([u, v], -1).float(), ring.float()


def draw(path, stages):
    """Draw the clouds. `stages` has each rank's shard before the gradient step and after it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), layout="constrained")
    for axes, shards in zip(figure.subplots(1, 2), zip(*stages, strict=True), strict=True):
        for shard in shards:
            axes.scatter(*shard.T, s=3, linewidths=0)
        axes.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05), aspect=1)
        axes.set_axis_off()
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", nargs="?", help="a file to draw in, for which rank 0 gathers all the points")
    parser.add_argument("--points", type=int, default=5000, help="on each side, over all ranks")
    parser.add_argument("--blur", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")

    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if options.device == "cuda" else "gloo")
    group, rank = dist.group.WORLD, dist.get_rank()
    x, y = (cloud.to(options.device) for cloud in clouds(options.points, rank, dist.get_world_size()))

    shards = []
    for stage in ("before", "after"):
        shards.append(x.cpu().detach())
        cost, misplaced = sinkhorn(x.requires_grad_(), y, options.blur, options.steps, group)
        cost.backward()  # On every rank.
        x = x.detach() - options.points * x.grad  # A whole step takes each point to where its mass goes.
        cost, misplaced = total(cost, group), total(misplaced, group)
        if rank == 0:
            print(f"{stage} the step: cost {cost:.5f}, misplaced mass {misplaced:.5f}", flush=True)
    if options.picture:
        stages = [None] * dist.get_world_size() if rank == 0 else None
        dist.gather_object(shards, stages)
        if rank == 0:
            draw(options.picture, stages)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

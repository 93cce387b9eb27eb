"""Times of sharded reductions on 1 rank and on 2, over gloo on this machine, beside those of a call without a group.

    python benchmarks/sharded.py [--points 50000] [--ranks 1 2]

The problem stays the same as ranks are added. Each rank has one thread, and a core of its own if there are enough.
A time is the best of several runs, each of which lasts until the slowest rank is done.
"""

import argparse
import multiprocessing
import os
import socket
import tempfile
import time

import torch
import torch.distributed as dist

import portalazy
from portalazy.torch import Vi, Vj


def product(x, y, b, **options):
    return (-Vi(x).sqdist(Vj(y))).exp().matvec(b, **options)


def with_gradients(*arrays, **options):
    arrays = [array.detach().requires_grad_() for array in arrays]
    product(*arrays, **options).sum().backward()


def logsumexp(x, y, b, **options):
    return (Vj(b) - Vi(x).sqdist(Vj(y))).logsumexp(dim=1, **options)


def neighbours(x, y, b, **options):
    return Vi(x).sqdist(Vj(y)).argKmin(10, dim=1, **options)


def best_time(work, arrays, options, repeats):
    work(*arrays, **options)
    times = torch.empty(repeats, dtype=torch.float64)
    for repeat in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        work(*arrays, **options)
        times[repeat] = time.perf_counter() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.min().item()


def measure(rank, ranks, store, settings, found):
    if hasattr(os, "sched_setaffinity") and len(cores := sorted(os.sched_getaffinity(0))) >= ranks:
        os.sched_setaffinity(0, [cores[rank]])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    portalazy.use("cpu")
    portalazy.tolerance(0)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    points, repeats, times = settings.points, settings.repeats, {}
    rows = [
        ("Gaussian kernel product", product, points, repeats),
        ("The same, with three gradients", with_gradients, points, repeats),
        ("`logsumexp`", logsumexp, points, repeats),
        ("10 nearest neighbours", neighbours, points, repeats),
        ("Gaussian kernel product", product, 100, 50 * repeats),
    ]
    for name, work, size, count in rows:
        arrays = [torch.randn(size, width).tensor_split(ranks)[rank] for width in (3, 3, 1)]
        if ranks == 1:
            times[name, size, 0] = best_time(work, arrays, {}, count)
        times[name, size, ranks] = best_time(work, arrays, {"group": dist.group.WORLD}, count)
    if rank == 0:
        found.put(times)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--points", type=int, default=50_000, help="on each side, over all ranks")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=3)
    settings = parser.parse_args()
    os.environ["PORTALAZY_NUM_THREADS"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

    counts, times, found = sorted({1, *settings.ranks}), {}, multiprocessing.get_context("spawn").SimpleQueue()
    for ranks in counts:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(measure, (ranks, f"{folder}/store", settings, found), ranks)
        times |= found.get()
    titles = ["Workload", "M = N", "No group", *(f"{ranks} rank{'s' * (ranks > 1)}" for ranks in counts)]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    for name, size in dict.fromkeys(key[:2] for key in times):
        cells = (f"{1e3 * times[name, size, ranks]:.4g} ms" for ranks in (0, *counts))
        print(f"| {name} | {size:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

"""What the tests of long work, concurrency and leaks share.

They use one formula, so that each device compiles it once.
"""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np

from portalazy._frontend.evaluation import recent_masks, reductions
from portalazy._runtime.launch import kernel_cache, launch_plan, specialise, time_slicing
from portalazy.backends.cpu import CpuBackend
from portalazy.numpy import LazyTensor
from tools.ports.gpus import SMALLEST

SMALL_GPU = replace(SMALLEST, compute_units=8)
GPU = replace(SMALL_GPU, constant_bytes=0, constant_arguments=0)
X, Y = (np.random.default_rng(points).random((points, 2), np.float32) for points in (600, 3000))


def total(x, y, scale=1.5):
    return ((LazyTensor(x[..., :, None, :]) - LazyTensor(y[..., None, :, :])) ** 2 * scale).sum(-1).sum(dim=x.ndim - 1)


def dense_total(x, y, scale=1.5):
    return ((x.astype(float)[:, None] - y) ** 2 * scale).sum((1, 2))[:, None]


def forget_calls():
    """Drop the remembered calls, which follow from constants that a test may patch. Kernels stay compiled."""
    masked = recent_masks._BY_STRUCTURE, recent_masks._WITHOUT_STRUCTURE
    for cache in (specialise._SEEN, specialise._SEEN_BY_DOMAIN, reductions._RECENT, *masked):
        cache.clear()


def _forget_timings():
    forget_calls()
    for compiled in kernel_cache._COMPILED.values():
        for each in compiled.by_program.values():
            each.long_runs.speed = 0


@contextlib.contextmanager
def shortest_launches(also_on_cpu=True):
    """Make every call count as long, and split it into the shortest possible launches. Yields the list of launches."""
    launches, launch = [], time_slicing._Slicer._launch
    with (
        mock.patch.object(launch_plan, "_SURELY_SHORT", 0),
        mock.patch.multiple(time_slicing, _AIM=0, _TOLERATED=0, _MOST_CHANGE=1),
        mock.patch.object(CpuBackend, "assumed_speed", 1e9 if also_on_cpu else None),
        mock.patch.object(time_slicing._Slicer, "_launch", lambda *given: (launches.append(given), launch(*given))),
    ):
        _forget_timings()
        try:
            yield launches
        finally:
            _forget_timings()


def training_step(random):
    """A loss, its trained tensors, and a function for the dense loss.

    Sizes, ranges and a scalar vary, but not the kernels.
    """
    import torch

    from portalazy.torch import Pm, Vi, Vj

    rows, columns, scale = int(random.integers(5, 9)), int(random.integers(300, 600)), float(random.uniform(1.1, 1.9))
    first, end = int(random.integers(100)), int(random.integers(200, 300))
    x, y, weight = (torch.from_numpy(random.random((points, 1), np.float32)) for points in (rows, columns, 1))
    trained = x.requires_grad_(), weight.requires_grad_()
    ranges = tuple(map(torch.tensor, ([[0, rows]], [1], [[first, end]], [[first, end]], [1], [[0, rows]])))
    loss = (Vi(x).sqdist(Vj(y)) * Pm(weight[0]) * scale).sum(dim=1, ranges=ranges).sum()
    return loss, trained, lambda: ((x - y[first:end].T) ** 2 * weight * scale).sum()

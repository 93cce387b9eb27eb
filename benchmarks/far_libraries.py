"""Runs unmodified GPyTorch and geomloss on portalazy for far.py, in a new process for each PORTALAZY_TOLERANCE."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from contenders import timed
from far_rows import inputs
from torch import Tensor

import portalazy

_BLUR = 0.5


def _gpytorch(name: str, points: int) -> list[Tensor]:
    """A kernel's product, and the gradient of `b K b` for its length, which a marginal likelihood needs."""
    from gpytorch.kernels import keops

    x, _, b = inputs(points)
    kernel = getattr(keops, name)()
    product = kernel(x) @ b
    return [product, *torch.autograd.grad((product * b).sum(), kernel.raw_lengthscale)]


def _geomloss(name: str, points: int) -> list[Tensor]:
    """A kernel loss between two clouds, and its gradient for the first."""
    from geomloss import SamplesLoss

    x, y, _ = inputs(points)
    loss = SamplesLoss(name, blur=_BLUR, backend="online")(x.requires_grad_(), y + 0.5)
    return [loss.reshape(1), *torch.autograd.grad(loss, x)]


# Each gives a result and a gradient, for a number of points.
JOBS: dict[str, Callable[[int], list[Tensor]]] = {
    **{f"GPyTorch, `keops.{name}`": partial(_gpytorch, name) for name in ("RBFKernel", "MaternKernel")},
    **{f"geomloss, {name}": partial(_geomloss, name) for name in ("gaussian", "laplacian", "energy")},
}


def _start(tolerance: float | None) -> None:
    os.environ["PORTALAZY_TOLERANCE"] = str(tolerance)
    portalazy.install_as_pykeops()
    portalazy.use("cpu")


def _run(job: str, points: int, warming_points: int) -> tuple[float, list[Any]]:
    JOBS[job](warming_points)
    time, results = timed(partial(JOBS[job], points))
    return time, [result.detach().numpy() for result in results]


@contextmanager
def process(tolerance: float | None) -> Iterator[Callable[[str, int], tuple[float, list[Tensor]]]]:
    """Gives a function that runs a job in a process with this tolerance, and returns its seconds and its results."""

    def run(job: str, points: int) -> tuple[float, list[Tensor]]:
        # Over every pair, a smaller call compiles the same kernels.
        time, results = worker.submit(_run, job, points, points if tolerance else points // 4).result()
        return time, list(map(torch.from_numpy, results))

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (tolerance,)) as worker:
        yield run

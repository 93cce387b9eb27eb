"""Times unmodified geomloss on portalazy against its peers, in the same run: python benchmarks/sinkhorn.py --help

One process cannot hold both portalazy and PyKeOps under geomloss, so ours runs in a worker.
"""

import argparse
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from contenders import PEERS, Contender, is_installed, keops_tensor
from races import TOLERANCE, Race, default_devices, run_race
from torch import Tensor

import portalazy
from portalazy._compiler.planning.target import Limits, PlanOverrides, Policy
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.devices.explicit import selected
from portalazy.backends.interface import Backend

_BLUR = 0.05
Job = tuple[
    int, int, str, bool
]  # The points in a cloud, their dimension, torch's device, and whether to differentiate.


@cache
def _clouds(points: int, width: int, tensors: str) -> tuple[Tensor, Tensor]:
    random = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, points, width, generator=random).to(tensors)
    return x, y + 0.5


def _divergence(loss: Callable[..., Tensor], job: Job, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    *size, with_gradient = job
    x, y = (cloud.to(dtype) for cloud in _clouds(*size))
    value = loss(x := x.detach().requires_grad_(with_gradient), y)
    return [
        each.detach().cpu() for each in (value.reshape(1), *(torch.autograd.grad(value, x) if with_gradient else ()))
    ]


def _geomloss() -> Callable[..., Tensor]:
    from geomloss import SamplesLoss

    return SamplesLoss("sinkhorn", p=2, blur=_BLUR, backend="online")


def _keops(job: Job) -> Contender:
    if keops_tensor().__module__.startswith("portalazy"):
        raise RuntimeError("portalazy stands in for PyKeOps in this process.")
    _divergence(_geomloss(), (64, *job[1:]))  # Its kernels serve any size.
    return partial(_divergence, _geomloss(), job)


def _flash(job: Job) -> Contender:
    """flash-sinkhorn with geomloss's cost and schedule, and in float32, where its default is TF32."""
    from flash_sinkhorn import SamplesLoss

    loss = SamplesLoss("sinkhorn", p=2, blur=_BLUR, debias=True, half_cost=True, allow_tf32=False)
    _divergence(loss, job)
    return partial(_divergence, loss, job)


@cache
def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), portalazy.install_as_pykeops)


def _in_worker(function: Callable[..., list[Any]], *arguments: Any) -> list[Tensor]:
    return [torch.from_numpy(array) for array in _worker().submit(function, *arguments).result()]


@cache
def _variant(name: str, limits: Limits, overrides: PlanOverrides, policy: Policy) -> Backend:
    return backend(name).variant(limits, overrides, policy)


def _on_portalazy(job: Job, *device: Any) -> list[Any]:
    with portalazy.use(_variant(*device)), portalazy.tolerance(0):
        return [result.numpy() for result in _divergence(_geomloss(), job)]


def _ours(job: Job) -> list[Tensor]:
    """Run the job on portalazy in the worker, on the device that this process has chosen."""
    device = selected()
    return _in_worker(_on_portalazy, job, device.name, device.limits, device.overrides, device.policy)


class _Softmin(torch.autograd.Function):
    """logsumexp_j(h_j - scale * |x_i - y_j|^2 / 2) in dense chunks. geomloss differentiates it for x alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, h: Tensor, scale: Tensor) -> Tensor:
        totals, means = [], []
        offsets = h.T - scale * y.square().sum(1) / 2
        for rows in x.split(max(1, (2**26 if x.is_cuda else 2**20) // len(y))):
            scores = torch.addmm(offsets, scale * rows, y.T)
            totals.append(scores.logsumexp(1, keepdim=True))
            if ctx.needs_input_grad[0]:
                means.append(scores.softmax(1) @ y)
        ctx.slope = scale * (torch.cat(means) - x) if means else None
        return torch.cat(totals) - scale * x.square().sum(1, keepdim=True) / 2

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> tuple[Tensor, None, None, None]:
        return adjoint * ctx.slope, None, None, None


def _reference(job: Job) -> list[Any]:
    """geomloss's own loop in float64, with dense torch in the place of either library's reduction."""
    from geomloss._legacy import sinkhorn_samples

    with mock.patch.object(sinkhorn_samples, "lse_genred", lambda *arguments, **options: _Softmin.apply):
        return [result.numpy() for result in _divergence(_geomloss(), job, torch.float64)]


def race(width: int, tensors: str, peers: Sequence[str], points: int | None = None, gradient: bool = False) -> Race:
    points = points or (5_000 if tensors == "cpu" else 50_000)
    job = points, width, tensors, gradient
    ways = {"pykeops": {"geomloss, online": partial(_keops, job)}}
    if tensors != "cpu":
        ways["flash"] = {"float32": partial(_flash, job)}
    return Race(
        f"unmodified geomloss, online, {width}-D",
        f"{points:,}²",
        partial(_ours, job),
        {peer: ways[peer] for peer in peers if peer in ways},
        slice(None),
        partial(_in_worker, _reference, job),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", default="cuda" if torch.cuda.is_available() else "cpu", help="torch's device")
    parser.add_argument("--device", help="ours to time; default: the tensors' own")
    parser.add_argument("--points", type=int, help="in each cloud")
    parser.add_argument("--dimension", type=int, default=3)
    parser.add_argument("--gradient", action="store_true", help="time the gradient for the first cloud too")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device = options.device or default_devices(options.tensors)[0]
    peers = [peer for peer in PEERS if is_installed(peer)]
    chosen_race = race(options.dimension, options.tensors, peers, options.points, options.gradient)
    result = run_race(chosen_race, {device: device}, options.rounds)
    for name, seconds in (result.ours | result.peers).items():
        errors = ", ".join(f"{error:.1e}" for error in result.errors[name])
        print(f"{PEERS.get(name, name)}: {1e3 * seconds:.0f} ms for {result.size}, with an error of {errors}")
    for name, failure in result.failures.items():
        print(f"{name} failed: {failure}")
    if result.failures:
        return 1
    # A small blur magnifies the rounding of float32 potentials in the gradient, whoever computes them.
    allowed = max(TOLERANCE, 2 * result.errors.get("pykeops", [0])[-1])
    loss_error, last_error = result.errors[device][0], result.errors[device][-1]
    is_right = loss_error <= TOLERANCE and last_error <= allowed
    print("Our result is right." if is_right else "Our result is WRONG.")
    return 0 if is_right else 1


if __name__ == "__main__":
    raise SystemExit(main())

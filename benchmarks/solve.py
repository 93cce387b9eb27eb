"""Kernel systems: `K.solve` against one product, plain conjugate gradients and GPyTorch's solver.

    python benchmarks/solve.py

Points are uniform in the unit cube, in float32, and the right-hand side is normal. Every solver gets portalazy's
products, so only the methods differ, and each time includes making the preconditioner. The residual is the true one,
relative to b and computed in float64. The script fails if ours misses `eps`, or is not the fastest.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from linear_operator import settings
from torch import Tensor

import portalazy
from portalazy._frontend.linalg.operators import Shifted
from portalazy.torch import Vi, Vj, as_linear_operator
from portalazy.torch._linear_operator import LazyLinearOperator

ALPHA, EPS = 1e-2, 1e-3
LENGTHS = (0.04, 0.2, 1.0)
MOST_PRODUCTS = 20  # For the large system: its time, in times of one product.
_MOST_STEPS = 3000  # For the peers.
_GPYTORCH_RANKS = (15, 100)  # Its default, and a larger one.


def rbf(x: Tensor) -> Any:
    return (-Vi(x).sqdist(Vj(x)) / 2).exp()


def matern(x: Tensor) -> Any:
    """Of smoothness 3/2."""
    r = (3 * Vi(x).sqdist(Vj(x))).sqrt()
    return (1 + r) * (-r).exp()


class System(NamedTuple):
    kernel: Callable[[Tensor], Any]
    x: Tensor  # In units of the kernel's length.
    b: Tensor

    def residual(self, a: Tensor) -> float:
        with portalazy.tolerance(0):
            image = self.kernel(self.x.double()) @ a.double() + ALPHA * a.double()
        return float((image - self.b).norm() / self.b.norm())


def system_of(kernel: Callable[[Tensor], Any], length: float, points: int, tensors: str) -> System:
    random = torch.Generator().manual_seed(0)
    x, b = torch.rand(points, 3, generator=random), torch.randn(points, 1, generator=random)
    return System(kernel, (x / length).to(tensors), b.to(tensors))


Solved = tuple[Tensor, int]  # A solution, and the products that it took.


def ours(system: System) -> Solved:
    count, bind = 0, Shifted.bind

    def counted(times: Callable[[Tensor], Tensor], vector: Tensor) -> Tensor:
        nonlocal count
        count += 1
        return times(vector)

    with mock.patch.object(Shifted, "bind", lambda operator: partial(counted, bind(operator))):
        return system.kernel(system.x).solve(system.b, alpha=ALPHA, eps=EPS), count


def plain(system: System) -> Solved:
    """The textbook's method, with no check of the true residual."""
    K, residual = system.kernel(system.x), system.b
    a, direction, squared, steps = torch.zeros_like(residual), residual, residual.square().sum(), 0
    goal = EPS**2 * squared
    while squared > goal and steps < _MOST_STEPS:
        image = K @ direction + ALPHA * direction
        length = squared / (direction * image).sum()
        a, residual, previous = a + length * direction, residual - length * image, squared
        squared, steps = residual.square().sum(), steps + 1
        direction = residual + squared / previous * direction
    return a, steps


def gpytorch(rank: int, system: System) -> Solved:
    """What an exact GP of GPyTorch calls: conjugate gradients with a pivoted Cholesky factor of this rank."""
    count, matmul = 0, LazyLinearOperator._matmul

    def counted(operator: LazyLinearOperator, vector: Tensor) -> Any:
        nonlocal count
        count += 1
        return matmul(operator, vector)

    with (
        mock.patch.object(LazyLinearOperator, "_matmul", counted),
        settings.max_cholesky_size(0),
        settings.min_preconditioning_size(0),
        settings.max_preconditioner_size(rank),
        settings.max_cg_iterations(_MOST_STEPS),
        settings.cg_tolerance(EPS),
    ):
        return as_linear_operator(system.kernel(system.x)).add_jitter(ALPHA).solve(system.b), count


@contextmanager
def timed(seconds: list[float], like: Tensor) -> Iterator[None]:
    like.sum().item()  # It waits for a GPU.
    start = time.perf_counter()
    yield
    like.sum().item()
    seconds.append(time.perf_counter() - start)


def against_one_product(points: int, tensors: str, rounds: int) -> bool:
    system = system_of(rbf, 0.2, points, tensors)
    products: list[float] = []
    solves: list[float] = []
    for _ in range(rounds + 1):  # The first round compiles.
        with timed(products, system.b):
            system.kernel(system.x) @ system.b
        with timed(solves, system.b):
            a, count = ours(system)
    product, solve, residual = min(products[1:]), statistics.median(solves[1:]), system.residual(a)
    print(
        f"gp_solve: RBF of length 0.2, {points:,} points. One product takes {product:.3g} s, and the solve "
        f"{solve:.3g} s,\nwhich is {solve / product:.1f} products' time (target: {MOST_PRODUCTS}). It makes {count} "
        f"products, and its residual is {residual:.1e}.\n",
        flush=True,
    )
    return solve <= MOST_PRODUCTS * product and residual <= EPS


def against_peers(points: int, tensors: str) -> bool:
    solvers = {"portalazy": ours, "plain": plain} | {
        f"GPyTorch, rank {rank}": partial(gpytorch, rank) for rank in _GPYTORCH_RANKS
    }
    print(f"{points:,} points. Each cell has the seconds, the products and the residual.\n")
    print(f"| Kernel | Length | {' | '.join(solvers)} | Ahead by |\n|{'---|' * (len(solvers) + 3)}")
    is_ahead = True
    for name, kernel in {"RBF": rbf, "Matérn 3/2": matern}.items():
        gpytorch(2, system_of(kernel, 1e-3, points, tensors))  # This compiles the peers' kernels.
        for length in LENGTHS:
            system, cells, residuals = system_of(kernel, length, points, tensors), [], []
            seconds: list[float] = []
            ours(system)  # This compiles ours, and the products that all share.
            for solver in solvers.values():
                with timed(seconds, system.b):
                    a, count = solver(system)
                residuals.append(system.residual(a))
                cells.append(f"{seconds[-1]:.2f}, {count}, {residuals[-1]:.1e}")
            lead = min(seconds[1:]) / seconds[0]
            is_ahead &= lead > 1 and residuals[0] <= EPS
            print(f"| {name} | {length} | {' | '.join(cells)} | {lead:.1f}x |", flush=True)
    return is_ahead


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--large", type=int, default=50_000, help="points against one product; 0 leaves that out")
    parser.add_argument("--points", type=int, default=10_000, help="points against the peers; 0 leaves that out")
    parser.add_argument("--rounds", type=int, default=3, help="of the large system")
    parser.add_argument("--tensors", default="cpu", help="torch's device")
    options = parser.parse_args()
    is_met = not options.large or against_one_product(options.large, options.tensors, options.rounds)
    is_met &= not options.points or against_peers(options.points, options.tensors)
    raise SystemExit(0 if is_met else "A target was missed.")


if __name__ == "__main__":
    main()

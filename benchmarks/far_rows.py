"""The rows of far.py: sums in which every pair matters, each with the tolerance that it asks for."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from contenders import timed
from large_rows import Row
from races import errors_of
from torch import Tensor

import portalazy
from portalazy.torch import Vi, Vj

Kernel = Callable[[Any], Any]  # Of the squared distance. It takes lazy tensors and dense ones.

CHECKED_ROWS = 256
_COLUMNS_AT_ONCE = 1024  # For a reference, whose arrays then stay in cache.
_FMM_PRECISIONS = 1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5
_FMM_TRIAL_POINTS = 30_000


class FarRow(NamedTuple):
    row: Row  # Its reference is for the rows `checked(points)`.
    tolerance: float

    def ours(self) -> Sequence[Tensor]:
        with portalazy.tolerance(self.tolerance):
            return self.row.ours()


def checked(points: int) -> slice:
    """The evenly spaced rows on which a result is checked."""
    return slice(None, None, max(1, points // CHECKED_ROWS))


def error_of(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max(errors_of(results, checked(len(results[0])), expected))


def coulomb(squares: Any) -> Any:
    return squares.rsqrt()


def matern(squares: Any) -> Any:
    scaled = math.sqrt(3) * squares.sqrt()
    return (1 + scaled) * (-scaled).exp()


def gauss(squares: Any) -> Any:
    return (-squares / 2).exp()


def inputs(points: int, width: int = 3, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Two separate normal clouds, and normal weights. Their signs make the terms cancel, which is the hard case."""
    random = torch.Generator().manual_seed(0)
    return [torch.randn(points, each, generator=random, dtype=dtype) for each in (width, width, 1)]


def _dense_sums(terms: Callable[[Tensor, slice], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """For the checked rows, in float64: the total of `terms(offsets, columns)`, with offsets (width, rows, columns)."""
    rows, columns = x.detach()[checked(len(x))].double().T[:, :, None], y.detach().double().T.contiguous()[:, None]
    parts = (slice(first, first + _COLUMNS_AT_ONCE) for first in range(0, len(y), _COLUMNS_AT_ONCE))
    return sum(terms(rows - columns[..., part], part) for part in parts)


def product(summary: str, kernel: Kernel, x: Tensor, y: Tensor, b: Tensor) -> Row:
    def reference() -> list[Tensor]:
        return [_dense_sums(lambda offsets, part: kernel(offsets.square_().sum(0)) @ b[part].double(), x, y)]

    return Row(summary, len(x), lambda rows: [kernel(Vi(x[rows]).sqdist(Vj(y))) @ b], {}, reference)


def coulomb_far(points: int = 1_000_000) -> FarRow:
    return FarRow(product("`rsqrt(D) @ b`", coulomb, *inputs(points)), 1e-4)


def matern_far(points: int = 1_000_000) -> FarRow:
    return FarRow(product("Matérn 3/2 of length 1 `@ b`", matern, *inputs(points)), 1e-3)


def gauss_far(points: int = 1_000_000) -> FarRow:
    return FarRow(product("`exp(-D / 2) @ b`", gauss, *inputs(points)), 1e-4)


def tsne_far(points: int = 1_000_000) -> FarRow:
    """The repulsion of t-SNE: one cloud against itself, so that the gradient has a part for each side."""
    x = (20 * inputs(points, 2)[0]).requires_grad_()

    def compute(rows: slice) -> list[Tensor]:
        sums = (1 / (1 + Vi(x[rows]).sqdist(Vj(x)))).sum(dim=1)
        return [sums.detach(), *torch.autograd.grad(sums.sum(), x)]

    def terms(offsets: Tensor, _: slice) -> Tensor:
        kernel = 1 / (1 + offsets.square().sum(0))
        return torch.cat((kernel.sum(1, keepdim=True), -4 * (offsets * kernel.square()).sum(2).T), 1)

    summary = "`1 / (1 + D)` summed, with its gradient, in 2-D, spread 20"
    return FarRow(Row(summary, points, compute, {}, lambda: _dense_sums(terms, x, x).split((1, 2), 1)), 1e-3)


def _by_fmm3d(precision: float, x: Tensor, y: Tensor, b: Tensor) -> list[Tensor]:
    from fmm3dpy import lfmm3d

    targets, sources, charges = (each.double().numpy() for each in (x.T, y.T, b[:, 0]))
    potentials = lfmm3d(eps=precision, sources=sources, charges=charges, targets=targets, pgt=1).pottarg
    return [4 * math.pi * torch.from_numpy(potentials)[:, None]]


def fastest_fmm3d(points: int, tolerance: float, expected: Sequence[Tensor]) -> tuple[float, float, float]:
    """fmm3dpy's seconds on `coulomb_far`, its error, and its `eps`: the loosest whose error meets the tolerance.

    Its errors are far below its `eps`. A small trial rules out the settings that miss by more than twice.
    """
    few = min(points, _FMM_TRIAL_POINTS)
    small, small_expected, whole = inputs(few), coulomb_far(few).row.reference(), inputs(points)
    for precision in _FMM_PRECISIONS:
        if error_of(_by_fmm3d(precision, *small), small_expected) <= 2 * tolerance:
            time, results = timed(partial(_by_fmm3d, precision, *whole))
            if (error := error_of(results, expected)) <= tolerance:
                return time, error, precision
    raise RuntimeError(f"No setting of fmm3dpy meets {tolerance:g}.")


ROWS: dict[str, Callable[..., FarRow]] = {row.__name__: row for row in (coulomb_far, matern_far, gauss_far, tsne_far)}

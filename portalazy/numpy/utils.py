"""PyKeOps's dense helpers, for checking results on small inputs. `x` is (M, D), and `y` is (N, D)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portalazy._keops import helpers
from portalazy._keops.dense import as_dense, chosen, kernel_matrix, squared_distances

__all__ = [
    "WarmUpGpu",
    "chain_rules",
    "differences",
    "grad_np_kernel",
    "log_np_kernel",
    "log_sum_exp",
    "np_kernel",
    "np_kernel_sphere",
    "squared_distances",
]

_Functions = dict[str, Callable[..., Any]]
# Each kernel's logarithm, and the derivative of that, as functions of t = |x - y|^2 / s^2.
_LOGARITHMS: _Functions = {
    "gaussian": np.negative,
    "laplacian": lambda t: -np.sqrt(t),
    "cauchy": lambda t: -np.log1p(t),
    "inverse_multiquadric": lambda t: -np.log1p(t) / 2,
}
_SLOPES: _Functions = {
    "gaussian": lambda t: -1,
    "laplacian": lambda t: -0.5 / np.sqrt(t),
    "cauchy": lambda t: -1 / (1 + t),
    "inverse_multiquadric": lambda t: -0.5 / (1 + t),
}
_ON_SPHERE: _Functions = {
    "linear": lambda cosine, s: cosine,
    "binet": lambda cosine, s: cosine**2,
    "gaussian_oriented": lambda cosine, s: np.exp(2 * (cosine - 1) / s**2),
    "gaussian_unoriented": lambda cosine, s: np.exp(2 * (cosine**2 - 1) / s**2),
}


def differences(x: Any, y: Any) -> Any:
    """`x_i - y_j`, as (D, M, N)."""
    return np.moveaxis(as_dense(x)[:, None] - as_dense(y), -1, 0)


def np_kernel(x: Any, y: Any, s: Any, kernel: str) -> Any:
    """The (M, N) "gaussian", "laplacian", "cauchy" or "inverse_multiquadric" kernel of scale `s`."""
    return kernel_matrix(np, x, y, s, kernel)


def log_np_kernel(x: Any, y: Any, s: Any, kernel: str) -> Any:
    """The logarithm of `np_kernel`."""
    return chosen(_LOGARITHMS, kernel)(squared_distances(x, y) / s**2)


def grad_np_kernel(x: Any, y: Any, s: Any, kernel: str) -> Any:
    """The derivative of `np_kernel` with respect to the squared distance."""
    return np_kernel(x, y, s, kernel) * _SLOPES[kernel](squared_distances(x, y) / s**2) / s**2


def np_kernel_sphere(nalpha: Any, nbeta: Any, s: Any, kernel: str) -> Any:
    """The (M, N) "linear", "binet", "gaussian_oriented" or "gaussian_unoriented" kernel between unit vectors."""
    return chosen(_ON_SPHERE, kernel)(as_dense(nalpha) @ as_dense(nbeta).T, s)


def chain_rules(q: Any, ax: Any, by: Any, Aa: Any, p: Any) -> Any:
    """The float32 (M, D) gradient for `ax` of `(q * (K @ p)).sum()`, where `Aa` is K's `grad_np_kernel`."""
    return (2 * differences(ax, by) * as_dense(Aa) * (as_dense(q) @ as_dense(p).T)).sum(-1).T.astype(np.float32)


def log_sum_exp(mat: Any, axis: int = 0) -> Any:
    """`log(exp(mat).sum(axis))` without overflow."""
    return np.logaddexp.reduce(as_dense(mat), axis)


def WarmUpGpu() -> None:
    """Start the drivers and the compiler, so that a timing which follows does not pay for them."""
    helpers.WarmUpGpu("numpy")

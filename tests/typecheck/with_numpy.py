"""Like with_torch.py, for what differs with NumPy."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

from portalazy.numpy import KernelSolve, LazyTensor, Vi, Vj

Array = NDArray[Any]


def formulas(x: NDArray[np.float64], scale: NDArray[np.float64]) -> None:
    d = Vi(x) - Vj(x)
    assert_type((-(d**2).sum(-1)).exp(), LazyTensor)
    assert_type(d * scale, LazyTensor)
    assert_type(scale * d, LazyTensor)
    assert_type(d.max(axis=-1).clamp(0, 1), LazyTensor)
    np.exp(d).sum(axis=1)
    (Vi(0, 2) | Vj(1, 2)).sum(axis=1)(x, x)


def results(K: LazyTensor, x: NDArray[np.float64], b: NDArray[np.float64]) -> None:
    assert_type(K.sum(axis=1), Array)
    assert_type(K.argmin(0), Array)
    assert_type(K.logsumexp(axis=1), Array)
    assert_type(K.Kmin_argKmin(2, axis=1), tuple[Array, Array])
    assert_type(K.sum(axis=(0, 1), keepdims=True), Array)
    assert_type(K.logsumexp(axis=(0, 1), keepdims=True), Array)
    assert_type(K.histogram(10), tuple[Array, Array])
    assert_type(K.histogram(10, (0, 1), weight=K), tuple[Array, Array])
    assert_type(K.quantile([0.1, 0.9]), Array)
    assert_type(K.prod(1), Array)
    assert_type(K.sum((0, 1)), Array)
    assert_type(K @ b, Array)
    assert_type(b.T @ K, Array)
    assert_type(K.solve(b, alpha=1.0), Array)
    assert_type(K.dense(), Array)
    assert_type((K @ K.T).solve(b, alpha=1.0), Array)
    solve = KernelSolve("(x | y) * a", ["x = Vi(2)", "y = Vj(2)", "a = Vj(1)"], "a", axis=1)
    assert_type(solve(x, x, b, alpha=1.0), Array)


def mistakes(K: LazyTensor, b: NDArray[np.float64]) -> None:
    K.cosh()  # type: ignore[attr-defined]
    K.toarray()  # type: ignore[attr-defined]
    K.sum(axis=1, keepdims=True)  # type: ignore[call-overload]
    K.sum(axis=1).exp()  # type: ignore[attr-defined]
    K.solve(b, maxiter=3)  # type: ignore[call-overload]

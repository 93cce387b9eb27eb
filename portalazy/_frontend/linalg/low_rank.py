"""Approximations of low rank, which take the largest eigenvalues out of a system.

Arrays are (B, n, ...), as a Grouping lays them out. Those with a row for each unknown stay on their device, and the
small square ones are factorised on the host, in double precision.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from portalazy._frontend.inputs.library import library_of
from portalazy._frontend.linalg.diagnosis import CLEARLY_UNSYMMETRIC, random_like
from portalazy._frontend.linalg.entries import Entries
from portalazy._frontend.linalg.operators import Matvec

COLUMNS_AT_ONCE = 32  # In a product with a sketch. One width needs one kernel.
# Rounding gives a matrix that is nearly singular small eigenvalues of either sign, which must not be amplified: a
# smooth right-hand side does not need them, and would drown in their errors. So a preconditioner treats the system as
# if its noise were at least this many times their size.
_ABOVE_ROUNDING = 30
_CLEARLY_NEGATIVE = -0.01  # An eigenvalue, relative to a diagonal of 1.


def adjoint(matrices: Any) -> Any:
    return matrices.conj().swapaxes(-1, -2)


def on_host(array: Any) -> Any:
    """A NumPy copy in double precision."""
    found = library_of(array).admit(array)[2].inspect(array)
    return found.astype(np.result_type(found, np.float64))


def beside(array: Any, like: Any) -> Any:
    """A NumPy array, with the dtype and on the device of `like`."""
    _, dtype, memory = library_of(like).admit(like)
    return memory.adopt(np.ascontiguousarray(array, dtype))


def _on_host_with(like: Any, name: str, matrices: Any) -> Any:
    """Apply the function of this name in the `linalg` of the library of `like` to NumPy's matrices.

    torch's has the threads of the large products. NumPy's would start others, which spin after each call.
    """
    xp = library_of(like).xp
    found = getattr(xp.linalg, name)(matrices if xp is np else xp.from_numpy(matrices))
    return tuple(map(np.asarray, found)) if isinstance(found, tuple) else np.asarray(found)


@dataclass(frozen=True, eq=False)
class Deflation:
    """The positive definite map S S', where S = I - L X L' shrinks the range of L.

    Woodbury's formula gives the same map with half the work, but it subtracts numbers that agree to as many digits as
    the condition number has, and in float32 is then not positive definite. Each S loses half of those digits.
    """

    factor: Any  # L, (B, n, r).
    core: Any  # X, (B, r, r).

    def __call__(self, vectors: Any) -> Any:
        for core in (adjoint(self.core), self.core):
            vectors = vectors - self.factor @ (core @ adjoint(adjoint(vectors) @ self.factor))
        return vectors


def inverse_of_identity_plus(factor: Any) -> Deflation:
    """The inverse of I + L L', for a factor L."""
    gram, identity = on_host(adjoint(factor) @ factor), np.eye(factor.shape[-1])
    # The Gram matrix was rounded, and a slightly larger diagonal keeps it positive definite.
    gram += identity * (1 + gram * 16 * float(library_of(factor).xp.finfo(factor.dtype).eps))
    # This is Andrews's square root, which Kalman filters use: X is the inverse of C C' + C', where C C' = I + L'L.
    root = _on_host_with(factor, "cholesky", gram)
    return Deflation(factor, beside(_on_host_with(factor, "inv", gram + adjoint(root)), factor))


class PivotedCholesky:
    """A factor L with L L' just below a positive semidefinite matrix, grown by blocks of randomly pivoted Cholesky.

    Each pivot is drawn in proportion to what L L' still lacks of the diagonal. The first columns of L are the factor of
    a lower rank.
    """

    def __init__(self, diagonal: Any, noise: Any) -> None:
        """The matrix has this `diagonal`, and the system adds `noise` to it. Both are (B, N), and their sum is 1."""
        self.factor: Any = None
        self.rank = 0
        self._diagonal, self._noise = on_host(diagonal), on_host(noise)
        self.least_noise: Any = None  # (B, 1), once there are columns: see `_ABOVE_ROUNDING`.
        self._missing = self._diagonal.copy()
        self._generator = np.random.default_rng(0)
        self.is_symmetric = True  # And finite, as far as the pivots have shown.
        self.density = 1.0  # The share of the entries that are not negligible.
        self.excess = math.inf  # About the largest eigenvalue that is left, in units of the noise.
        self.correlation = math.inf  # The same, in units of the diagonal that is left. It is 1 for white noise.

    @property
    def share_left(self) -> float:
        """The mean share of the trace that the factor does not hold."""
        return float(np.mean(self._missing.sum(-1) / self._diagonal.sum(-1).clip(1e-300)))

    def grow(self, entries: Entries, count: int) -> bool:
        """Add columns. It returns False, and adds none, if the matrix is not symmetric and positive semidefinite."""
        library, xp = entries.library, entries.library.xp
        # The smallest of exponential variables with these rates are a sample without replacement.
        keys = self._generator.standard_exponential(self._missing.shape) / self._missing.clip(1e-30)
        pivots = np.argpartition(keys, count - 1)[:, :count].copy()
        rows, chosen = entries.rows(pivots), entries.memory.adopt(pivots)
        if self.rank:
            rows = rows - library.gather(self.factor, chosen) @ adjoint(self.factor)
        else:
            self.density = on_host((abs(rows) > entries.rounding / 100).sum(-1)).mean() / entries.size
            row_norms = np.sqrt(on_host((rows.conj() * rows).real.sum(-1)).mean(-1, keepdims=True))
            self.least_noise = _ABOVE_ROUNDING * entries.rounding * row_norms.clip(0.1)
            self._noise = np.maximum(self._noise, self.least_noise)
        core = on_host(library.gather(rows.swapaxes(-1, -2), chosen)).swapaxes(-1, -2)
        self.is_symmetric = bool(abs(core - adjoint(core)).max() <= CLEARLY_UNSYMMETRIC)
        if not self.is_symmetric:
            return False
        values, vectors = _on_host_with(rows, "eigh", core)
        if values.min() < _CLEARLY_NEGATIVE:
            return False
        # A negative eigenvalue shows how large the errors of the entries are, where a formula loses digits.
        jitter = np.maximum(entries.rounding, -3 * values[:, :1])
        columns = adjoint(rows) @ beside((vectors / np.sqrt(values + jitter)[:, None])[..., ::-1], rows)
        gained = on_host((columns.conj() * columns).real.sum(-1))
        if not np.isfinite(gained).all():
            return False
        self.factor = xp.concatenate([self.factor, columns], -1) if self.rank else columns
        self.rank += count
        self._missing = (self._missing - gained).clip(0)
        self.excess = (gained / self._noise).sum(-1).mean() / count
        self.correlation = (gained / self._shift()).sum(-1).mean() / count
        return True

    def is_exhausted(self, entries: Entries) -> bool:
        """Whether the rest of the matrix is rounding error."""
        return bool(self._missing.mean(-1).max() <= entries.rounding)

    def _shift(self) -> Any:
        """The diagonal that stands for the noise and for all that the factor leaves out."""
        share = self._missing.sum(-1, keepdims=True) / self._diagonal.sum(-1, keepdims=True).clip(1e-300)
        return self._noise + share * self._diagonal

    def inverse(self) -> Matvec:
        """Roughly the inverse of the system, as that of L L' plus a diagonal."""
        weights = beside(self._shift()[..., None] ** -0.5, self.factor)
        deflation = inverse_of_identity_plus(self.factor * weights)
        return lambda vectors: weights * deflation(weights * vectors)


def sketched(times: Matvec, like: Any, rank: int) -> tuple[Matvec, float]:
    """Roughly the inverse of |A|, which has the eigenvectors of A and the absolute values of its eigenvalues.

    It needs only `times`, the product with arrays (B, n, COLUMNS_AT_ONCE), so A may be indefinite, or a sum of
    products. `like` is any array (B, n, C). The second result is the factor by which the condition number falls.
    """
    xp, (count, unknowns, _) = library_of(like).xp, like.shape

    def image_of(vectors: Any) -> Any:
        padding = xp.broadcast_to(xp.zeros_like(vectors[..., :1]), (count, unknowns, -rank % COLUMNS_AT_ONCE))
        vectors = xp.concatenate([vectors, padding], -1)
        parts = [times(vectors[..., k : k + COLUMNS_AT_ONCE]) for k in range(0, rank, COLUMNS_AT_ONCE)]
        image = xp.concatenate(parts, -1)[..., :rank]
        image = image / xp.amax(abs(image), axis=(-2, -1), keepdims=True)
        if not xp.isfinite(image).all():
            raise np.linalg.LinAlgError("The matrix is zero, or not finite.")
        return image

    # With Q an orthonormal basis of A times random vectors, the root of (A Q)(A Q)' is just below |A|.
    start = random_like(like, np.random.default_rng(0), (count, unknowns, rank)) / unknowns**0.5
    basis = xp.linalg.qr(start if rank == unknowns else image_of(start))[0]
    vectors, values, _ = xp.linalg.svd(image_of(basis), full_matrices=False)
    values = on_host(values)
    values = np.maximum(values, values[:, :1] * _ABOVE_ROUNDING * float(xp.finfo(like.dtype).eps))
    shrinking = 1 - np.sqrt(values[:, -1:] / values)
    gain = float(np.exp(np.log(values[:, 0] / values[:, -1]).mean()))
    return Deflation(vectors, beside(shrinking[:, None] * np.eye(rank), vectors)), gain

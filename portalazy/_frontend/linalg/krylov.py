"""The steps of conjugate gradients and of MINRES, on NumPy or torch, for many systems at once.

Each method starts from a residual r, and builds a `correction` c while it updates `residual`, which is r - A c but for
rounding. When to stop is decided in `iteration.py`.
"""

from typing import Any, NamedTuple

from portalazy._frontend.linalg.operators import Matvec


class Space(NamedTuple):
    """The arrays that hold a batch of systems: their library, NumPy or torch, and the axes that one system spans."""

    xp: Any
    axes: tuple[int, ...]

    def dot(self, left: Any, right: Any) -> Any:
        """The real part of each system's inner product, divided by the number of unknowns."""
        return (left.conj() * right).real.mean(axis=self.axes, keepdims=True)

    def largest(self, array: Any) -> Any:
        """Each system's greatest absolute value, or 1 in the place of 0."""
        largest = self.xp.amax(abs(array), axis=self.axes, keepdims=True)
        return self.xp.where(largest == 0, 1, largest)


class ConjugateGradients:
    """For a positive definite matrix. A step is `look_ahead` and then `advance`, so that the caller can refuse it."""

    def __init__(self, space: Space, times: Matvec, precondition: Matvec | None, residual: Any) -> None:
        self._space, self._times, self._precondition = space, times, precondition
        self.residual, self.correction = residual, space.xp.zeros_like(residual)
        self.squared = space.dot(residual, residual)
        self.direction: Any = None

    def look_ahead(self, active: Any) -> Any:
        """Choose the next `direction`, and return the matrix's curvature along it. This takes the step's product."""
        xp, dot = self._space.xp, self._space.dot
        preconditioned = self._precondition(self.residual) if self._precondition else self.residual
        weight = dot(self.residual, preconditioned) if self._precondition else self.squared
        if self.direction is not None:
            preconditioned = preconditioned + xp.where(active, weight / self._weight, 0) * self.direction
        self.direction, self._image = preconditioned, self._times(preconditioned)
        self._weight: Any = weight
        self._curvature = dot(self.direction, self._image)
        return self._curvature

    def advance(self, active: Any) -> None:
        length = self._space.xp.where(active, self._weight / self._curvature, 0)
        self.correction = self.correction + length * self.direction
        self.residual = self.residual - length * self._image
        self.squared = self._space.dot(self.residual, self.residual)


class Minres:
    """Paige and Saunders's method, for any symmetric or Hermitian matrix. The preconditioner is positive definite.

    Lanczos's recurrence makes the matrix tridiagonal, and one Givens rotation in each step updates its QR factors.
    """

    def __init__(self, space: Space, times: Matvec, precondition: Matvec | None, residual: Any) -> None:
        self._space, self._times, self._precondition = space, times, precondition
        self.residual, self.squared = residual, space.dot(residual, residual)
        self.correction = self._vector = self._direction = self._older_direction = space.xp.zeros_like(residual)
        self._remainder = self._extend_basis(residual)  # The norm of the residual, in the preconditioner's metric.
        # The last rotation, and what it has left in the next column: one row above the diagonal, and two rows above.
        self._cosine, self._sine, self._above, self._two_above = -1.0, 0.0, 0.0, 0.0

    def _over(self, numerator: Any, denominator: Any) -> Any:
        """A quotient that is 0 where the denominator is. That ends a system whose Krylov space is exhausted."""
        return self._space.xp.where(denominator > 0, numerator / denominator, 0)

    def _extend_basis(self, vector: Any) -> Any:
        """Make the vector, normalised, the next one of Lanczos's basis, and return its norm."""
        preconditioned = self._precondition(vector) if self._precondition else vector
        self._norm = self._space.xp.sqrt(abs(self._space.dot(vector, preconditioned)))
        inverse = self._over(1, self._norm)
        self._older_vector, self._vector = self._vector, vector * inverse
        self._preconditioned = preconditioned * inverse if self._precondition else self._vector
        return self._norm

    def advance(self, active: Any) -> None:
        xp, dot, basis = self._space.xp, self._space.dot, self._preconditioned
        image = self._times(basis) - self._norm * self._older_vector
        diagonal = dot(basis, image)
        image = image - diagonal * self._vector
        below = self._extend_basis(image)

        above, two_above = self._cosine * self._above + self._sine * diagonal, self._two_above
        diagonal = self._sine * self._above - self._cosine * diagonal
        self._above, self._two_above = -self._cosine * below, self._sine * below
        inverse = self._over(1, xp.hypot(diagonal, below))
        self._cosine, self._sine = diagonal * inverse, xp.where(inverse > 0, below * inverse, 1)
        length, self._remainder = self._cosine * self._remainder, self._sine * self._remainder

        direction = (basis - two_above * self._older_direction - above * self._direction) * inverse
        self._older_direction, self._direction = self._direction, direction
        self.correction = xp.where(active, self.correction + length * direction, self.correction)
        self.residual = xp.where(active, self._sine**2 * self.residual - length * inverse * image, self.residual)
        self.squared = dot(self.residual, self.residual)

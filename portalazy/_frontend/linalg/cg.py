"""Conjugate gradients on NumPy or torch, for many systems at once, with the tests for giving up.

The residual that the recurrence updates may rise for thousands of steps on a system that converges in the end, and may
fall to 0 when rounding has ruined the solution. So the true residual is computed too, at intervals.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from portalazy._frontend.inputs.warning import warn

_SLACK = 10  # How many times `eps` a true residual may always be.
_HEADROOM = 2.0**40  # More than the number of terms in any sum.
_STEPS_BETWEEN_CHECKS = 20  # Later there are more, so that checks cost a twentieth of the steps at most.
# The residual may take this many steps to halve. Exact arithmetic needs one for each unknown.
_PATIENCE_PER_UNKNOWN, _LEAST_PATIENCE, _PATIENCE_WITHOUT_SYMMETRY = 5, 1000, 50

_ILL_CONDITIONED = "The matrix is too ill-conditioned for this precision, or it is not symmetric and positive definite."
_NOT_FINITE = "The matrix is singular, or its product with a vector overflows."


def solve(xp: Any, times: Callable[[Any], Any], b: Any, axes: tuple[int, ...], eps: float, max_iter: int | None) -> Any:
    """The `a` with `times(a) == b`. One system spans the `axes` of `b`, and `xp` is numpy or torch.

    A system that is not solved raises a RuntimeError. With `max_iter` it warns, and gives a partial result.
    """
    if 0 in b.shape:
        return xp.zeros_like(b)
    with np.errstate(all="ignore"):
        state = _Iteration(xp, times, b, axes, eps, max_iter)
        state.run()
        solution, squared, failed = state.outcome()
        if failed.any() and state.restart(failed):
            state.run()
            solution, squared, failed = state.outcome()
        if max_iter is None and state.active.any():
            failed &= state.stalled
        if failed.any():
            worst = float((squared / state.size)[failed].max().item()) ** 0.5
            found = (
                f"solve did not converge: after {state.steps} iterations the residual is {worst:.3g} of the "
                f"right-hand side, and eps is {eps:g}."
            )
            remedies = "a larger alpha or eps" + ", or float64" * (b.dtype != xp.float64)
            if max_iter is None:
                cause = _ILL_CONDITIONED if xp.isfinite(state.squared[failed]).all() else _NOT_FINITE
                raise RuntimeError(f"{found} {cause} Use {remedies}. For a partial result, give max_iter.")
            warn(f"{found} The result is partial. Use a larger max_iter, {remedies}.")
        return state.unscaled(solution)


class _Iteration:
    """The state of conjugate gradients on a batch of systems.

    Norms are squared and divided by the number of unknowns. The norms and the flags have one entry for each system.
    """

    def __init__(
        self, xp: Any, times: Callable[[Any], Any], b: Any, axes: tuple[int, ...], eps: float, max_iter: int | None
    ) -> None:
        self._xp, self._unscaled_times, self._axes, self._max_iter = xp, times, axes, max_iter
        precision = float(xp.finfo(b.dtype).eps)
        # Both b and the matrix are scaled to a size near 1, so that no product or square leaves the range of floats.
        self._scale, self._shrink = self._largest(b), None
        self._is_nan = ~xp.isfinite(self._scale)
        self._b = self._residual = self._direction = xp.where(self._is_nan, 0, b / self._scale)
        self.size = self.squared = self._mean(self._b * self._b)

        self._relative_goal = self.size * max(eps, precision) ** 2
        # PyKeOps's bound is absolute. It is relative too here, or a small b, such as a gradient, would give 0.
        absolute_goal = xp.maximum((eps / self._scale) ** 2, self.size * precision**2)
        self._goal = xp.where(absolute_goal < self._relative_goal, absolute_goal, self._relative_goal)
        # What rounding may leave of the true residual, once the recurrence has met its goal.
        self._tolerance = xp.maximum(_SLACK**2 * self._relative_goal, self.size * precision ** (2 / 3))
        # The steps of a stall grow as the root of the condition number, and no solvable one exceeds 1 / precision.
        unknowns = math.prod(b.shape[axis] for axis in axes)
        self._patience = max(_LEAST_PATIENCE, min(_PATIENCE_PER_UNKNOWN * unknowns, precision**-0.5))

        self._solution = self._best = xp.zeros_like(b)
        self._least = self._milestone = self.size  # The residual of `_best`, and its value when it last halved.
        self.steps = self._checked_at = 0
        self._idle = xp.zeros_like(self.size)  # The steps since that milestone.
        self.active = self.squared > self._goal
        self.stalled = self._is_suspect = xp.zeros_like(self.active)

    def _mean(self, array: Any) -> Any:
        return array.mean(axis=self._axes, keepdims=True)

    def _largest(self, array: Any) -> Any:
        largest = self._xp.amax(abs(array), axis=self._axes, keepdims=True)
        return self._xp.where(largest == 0, 1, largest)

    def _times(self, vector: Any) -> Any:
        """The product with the matrix, scaled to a size near 1. The first call measures the scale.

        Half of the scale is applied before the product and half after, which keeps both in the range of floats.
        """
        xp = self._xp
        if self._shrink is not None:
            return self._unscaled_times(vector * self._shrink) * self._shrink
        image = self._unscaled_times(vector)
        gain = self._largest(image)
        headroom = xp.where(xp.isfinite(gain), xp.ones_like(gain), _HEADROOM)
        if not xp.isfinite(gain).all():  # The entries may be finite, and only their sums too large.
            image = self._unscaled_times(vector / headroom)
            gain = self._largest(image)
        self._shrink = 2.0 ** -xp.round((xp.log2(xp.where(xp.isfinite(gain), gain, 1)) + xp.log2(headroom)) / 2)
        self._is_nan = self._is_nan | xp.isnan(gain)
        self.active = self.active & ~self._is_nan
        return image * self._shrink * (headroom * self._shrink)

    def run(self) -> None:
        while self.active.any() and self.steps != self._max_iter:
            previous = self._residual
            self._step()
            if self.steps - self._checked_at >= max(_STEPS_BETWEEN_CHECKS, self.steps // 20):
                self._stop_stalled(previous)
                if self._max_iter is None and self._has_failed():
                    return

    def _step(self) -> None:
        xp, direction = self._xp, self._direction
        image = self._times(direction)
        length = xp.where(self.active, self.squared / self._mean(direction * image), 0)
        self._solution, self._residual = self._solution + length * direction, self._residual - length * image
        previous, self.squared = self.squared, self._mean(self._residual * self._residual)
        self._direction = self._residual + xp.where(self.active, self.squared / previous, 0) * direction
        # It is left alone past the relative goal, so that the units of b cannot decide between success and failure.
        is_best = (self.squared < self._least) & (self._least > self._relative_goal)
        self._best = xp.where(is_best, self._solution, self._best)
        self._least = xp.where(is_best, self.squared, self._least)
        self.active = self.active & (self.squared > self._goal)
        self.steps += 1

    def _stop_stalled(self, previous: Any) -> None:
        """Deactivate the systems that can no longer converge. `previous` is the residual before the last step."""
        xp = self._xp
        progress = xp.where(self._least > self._relative_goal, self._least, self.squared)
        has_halved = 4 * progress <= self._milestone
        self._milestone = xp.where(has_halved, progress, self._milestone)
        self._idle = xp.where(has_halved, 0, self._idle + (self.steps - self._checked_at))
        self._checked_at = self.steps

        # Rounding errors between the two residuals add up and never cancel, so the true one cannot fall below them.
        drift = self._mean((self._b - self._times(self._solution) - self._residual) ** 2)
        is_hopeless = ~(drift <= 9 * self._tolerance)
        if self._max_iter is not None:  # A partial result is worth improving down to that floor.
            stalled = is_hopeless & ~(drift <= self._least)
        else:
            stalled = is_hopeless | (self._idle >= self._patience)
        # With a symmetric matrix each residual is orthogonal to the one before.
        overlap = self._mean(self._residual * previous) / xp.sqrt(self.squared) / xp.sqrt(self._mean(previous**2))
        stalled |= (abs(overlap) > 0.5) & (self._idle >= _PATIENCE_WITHOUT_SYMMETRY)
        # An indefinite matrix can throw one step far out and back, so it takes two checks in a row.
        stalled, self._is_suspect = stalled & self._is_suspect, stalled
        self.stalled = self.stalled | (stalled & self.active)
        self.active = self.active & ~stalled

    def _has_failed(self) -> bool:
        """Whether a system has stalled with no acceptable iterate, so that more steps would be wasted."""
        return bool((self.stalled & (self._least > _SLACK**2 * self._relative_goal)).any())

    def restart(self, failed: Any) -> bool:
        """Restart the failed systems whose recurrence has met its goal, and return whether there were any.

        They go on from the true residual, which removes most of the drift between the two residuals.
        """
        xp, again = self._xp, failed & (self.squared <= self._goal)
        if self.active.any() or not again.any():
            return False
        self._residual = self._direction = xp.where(again, self._b - self._times(self._solution), self._residual)
        self.squared = self._milestone = self._mean(self._residual**2)
        self._idle, self._goal, self.active = xp.zeros_like(self._idle), self._tolerance / 16, again
        return True

    def _true_residual(self, solution: Any) -> tuple[Any, Any]:
        """The squared norm of `b - A @ solution`, and whether it is small enough."""
        squared = self._mean((self._b - self._times(solution)) ** 2)
        allowed = self._xp.where(self._least <= self._relative_goal, self._tolerance, _SLACK**2 * self._relative_goal)
        return squared, (squared <= allowed) | self._is_nan

    def outcome(self) -> tuple[Any, Any, Any]:
        """The solution, its true residual, and whether that is too large."""
        xp = self._xp
        last, is_last_good = self._true_residual(self._solution)
        if is_last_good.all():
            return self._solution, last, ~is_last_good
        best, is_best_good = self._true_residual(self._best)
        # Where `max_iter` cut the steps short, the last iterate is the nearest to the solution, whatever its residual.
        takes_best = ~is_last_good & (is_best_good | (~self.active & ~(last <= best)))
        solution = xp.where(takes_best, self._best, self._solution)
        return solution, xp.where(takes_best, best, last), ~(is_last_good | is_best_good)

    def unscaled(self, solution: Any) -> Any:
        """Undo the scaling.

        As with a dense solver, a system whose b is not finite, or whose matrix holds NaN, gives NaN.
        """
        return self._xp.where(self._is_nan, math.nan, solution * self._shrink * (self._scale * self._shrink))

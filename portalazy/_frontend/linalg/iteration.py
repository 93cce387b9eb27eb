"""Runs a Krylov method until the true residual is small enough, or until it is clear that it never will be.

The residual that a method updates may rise for thousands of steps on a system that converges in the end, and may fall
to 0 when rounding has ruined the solution. So the true residual is computed too, at intervals and whenever the method
claims to be done. If it is too large, the method starts again from it: that is iterative refinement. Where the rounding
errors of a float32 product stand between the true residual and the goal, one product in float64 removes them.
"""

import math
from typing import Any, Protocol

import numpy as np

from portalazy._frontend.inputs.array_types import dtype_of
from portalazy._frontend.inputs.warning import warn
from portalazy._frontend.linalg import diagnosis
from portalazy._frontend.linalg.krylov import ConjugateGradients, Minres, Space
from portalazy._frontend.linalg.operators import Matvec
from portalazy._frontend.linalg.scaling import Normalised
from portalazy._progress import Progress

_SLACK = 10  # How many times `eps` a true residual may be, where rounding allows no better.
# Steps before a check of the true residual. Later there are more, so that checks cost a twentieth of the steps at most.
_FIRST_CHECK, _NEXT_CHECK, _REPEATED_CHECK = 10, 20, 5
_FIRST_REVIEW = 3  # Steps before asking for a better preconditioner. The wait then doubles each time.
# The residual may take this many steps to halve. Exact arithmetic needs one for each unknown.
_PATIENCE_PER_UNKNOWN, _LEAST_PATIENCE = 5, 1000
_PATIENCE_BY_ASYMMETRY = {diagnosis.CLEARLY_UNSYMMETRIC: 10, diagnosis.SLIGHTLY_UNSYMMETRIC: 100}
# A preconditioned solve that stalls within this many times `eps` goes on with plain steps, and this patience.
_NEAR, _PATIENCE_AT_THE_END = 100, 200
_FINEST_FLOAT32 = 1e-5  # A smaller `eps` gets no product in float64: the solution has too few digits to gain by it.
_ROUNDINGS = 10  # An eigenvalue within this many roundings of 0 may have either sign.


class Preconditioning(Protocol):
    """Where a solve gets its preconditioner, a function that is roughly the inverse of the matrix times any number."""

    is_users: bool

    def first(self, decay: float) -> Matvec | None:
        """The one to start with. `decay` is the natural logarithm of the factor by which the residual must fall."""

    def better(self, decay: float, taken: int, expected: float, is_definite: bool) -> Matvec | None:
        """A better one, if it is worth making. The present one has `taken` steps, and needs `expected` more."""


def solve(
    space: Space,
    times: Matvec,
    b: Any,
    eps: float,
    max_iter: int | None = None,
    *,
    start: Any = None,
    preconditioning: Preconditioning | None = None,
    precise_times: Matvec | None = None,
    passes_nan: bool = False,
    product_error: float = 0,
) -> Any:
    """The `a` with `times(a) == b`, for a symmetric or Hermitian matrix. The steps begin at `start`, or at 0.

    `precise_times` is the same product with smaller rounding errors. It is called once at most.
    `product_error` is the relative error that a product may have beyond rounding. So much may be left of the residual.

    A system that is not solved raises a RuntimeError. With `max_iter` it warns, and gives a partial result. One that
    is not finite counts as not solved, unless `passes_nan` is set: it then gives NaN, as a gradient must.
    """
    if 0 in b.shape:
        return space.xp.zeros_like(b)
    with np.errstate(all="ignore"), Progress("", 1, title="solve") as progress, progress.part(0):
        state = _Iteration(space, times, b, eps, max_iter, preconditioning, precise_times, passes_nan, product_error)
        state.run(start, progress)
        return state.outcome()


class _Iteration:
    """The state of a batch of systems, in units in which both b and the matrix have a size near 1.

    Norms are squared and divided by the number of unknowns. The norms and the flags have one entry for each system.
    """

    def __init__(
        self,
        space: Space,
        times: Matvec,
        b: Any,
        eps: float,
        max_iter: int | None,
        preconditioning: Preconditioning | None,
        precise_times: Matvec | None,
        passes_nan: bool,
        product_error: float,
    ) -> None:
        self._space, self._eps, self._max_iter = space, eps, max_iter
        self._preconditioning, self._passes_nan = preconditioning, passes_nan
        xp = self._xp = space.xp
        precision = self._precision = float(xp.finfo(b.dtype).eps)
        self._times, self._precise_times = Normalised(space, times), precise_times if eps >= _FINEST_FLOAT32 else None
        self._scale = 2.0 ** xp.floor(xp.log2(space.largest(b)) - 0.5)  # A power of two, so that scaling is exact.
        self._is_finite = xp.isfinite(self._scale)
        self._b = xp.where(self._is_finite, b / self._scale, 0)
        size = self._size = space.dot(self._b, self._b)

        self._relative_goal = size * max(eps, precision) ** 2
        # PyKeOps's bound is absolute. It is relative too here, or a small b, such as a gradient, would give 0.
        absolute_goal = xp.maximum((eps / self._scale) ** 2, size * precision**2)
        self._goal = self._target = xp.minimum(absolute_goal, self._relative_goal)
        # What rounding may leave of the true residual, once the method has met its goal.
        self._tolerance = xp.maximum(
            _SLACK**2 * self._relative_goal, size * max(precision ** (2 / 3), product_error**2)
        )
        # The steps of a stall grow as the root of the condition number, and no solvable one exceeds 1 / precision.
        unknowns = math.prod(b.shape[axis] for axis in space.axes)
        self._patience = max(_LEAST_PATIENCE, min(_PATIENCE_PER_UNKNOWN * unknowns, precision**-0.5))

        self._kind: type[ConjugateGradients | Minres] = ConjugateGradients
        self._precondition: Matvec | None = None
        self._anchor: tuple[Any, Any] | None = None  # A solution whose residual is known precisely, and that residual.
        self._examination: diagnosis.Examination | None = None
        # The best solution by its true residual, and the best by the method's own.
        self._solution = self._best = self._promising = xp.zeros_like(b)
        self._least_true = self._least = self._milestone = size  # The last is the residual when it last halved.
        self._idle = xp.zeros_like(size)  # The steps since that milestone.
        self._refined = xp.full_like(size, math.inf)  # The true residual at the last refinement.
        self._steps = self._checked_at = 0
        self._next_check = _FIRST_CHECK
        # An open system is not finished. An active one is open, and has not met the target of this run of the method.
        self._open = self._active = size > self._goal
        self._stalled = self._is_suspect = self._is_at_floor = xp.zeros_like(self._open)

    def run(self, start: Any, progress: Progress) -> None:
        self._require_finite(is_in_b=True)
        if not self._open.any():
            return
        residual = self._b if start is None else self._start_at(start)
        if self._preconditioning and self._max_iter != 0 and self._active.any():
            self._use(self._preconditioning.first(self._largest_log(self._least / self._goal)))
        self._restart(residual)
        self._begin_review()
        self._take_steps(progress)
        if self._precondition and self._steps != self._max_iter and self._finish_plainly():
            self._take_steps(progress)

    def _take_steps(self, progress: Progress) -> None:
        while self._steps != self._max_iter and self._active.any():
            if not self._step():
                continue
            if not self._active.any():
                self._refine(*self._verify())
            elif self._steps >= self._next_check:
                self._check()
            if self._steps >= self._next_review:
                self._review()
            if progress.is_long:
                self._show(progress)

    def _is_near(self) -> Any:
        return (self._least <= _NEAR**2 * self._relative_goal) & (self._precondition is not None)

    def _finish_plainly(self) -> bool:
        """Drop the preconditioner and go on from the best iterates, if all that failed came near. It says if they did.

        A singular system may still be solved to `eps` for a smooth b. A preconditioned method then keeps stirring what
        cannot be solved into the largest eigenvectors, whose residual the plain method removes first.
        """
        xp, failed = self._xp, ~self._is_solved()
        if not failed.any() or (failed & ~self._is_near()).any():
            return False
        self._solution = xp.where(failed, self._promising, self._best)
        residual, squared = self._verify(self._solution)
        self._precondition, self._next_review, self._patience = None, math.inf, _PATIENCE_AT_THE_END
        self._least, self._milestone, self._idle = (
            xp.where(failed, squared, self._least),
            squared,
            xp.zeros_like(squared),
        )
        self._refined, self._target = xp.full_like(squared, math.inf), self._goal
        self._open = self._active = failed & (squared > self._goal)
        self._stalled = self._is_suspect = xp.zeros_like(failed)
        self._checked_at, self._next_check = self._steps, self._steps + _NEXT_CHECK
        self._restart(residual)
        return True

    def _require_finite(self, is_in_b: bool) -> None:
        if self._passes_nan or self._is_finite.all():
            return
        if self._max_iter is None:
            raise RuntimeError(diagnosis.not_finite(is_in_b))
        warn(f"{diagnosis.not_finite(is_in_b)} The solution of such a system is NaN.")
        self._passes_nan = True

    def _first_product(self, vector: Any) -> Any:
        """A product that is not part of a step, after which the systems with a matrix that is not finite are closed."""
        image = self._times(vector)
        self._close_not_finite()
        return image

    def _close_not_finite(self) -> None:
        self._is_finite = self._is_finite & self._times.is_finite
        self._require_finite(is_in_b=False)
        self._open, self._active = self._open & self._is_finite, self._active & self._is_finite

    def _start_at(self, start: Any) -> Any:
        """Make the user's guess the solution so far, and return its residual."""
        xp, largest = self._xp, self._space.largest(start)
        is_used = self._open & (self._space.dot(start / largest, start / largest) > 0)
        unit = xp.where(is_used, start / largest, self._b)  # The first product measures the matrix, so it is never 0.
        image, shrink = self._first_product(unit), self._times.shrink
        factor = xp.where(is_used, largest / shrink / (self._scale * shrink), 0)
        self._solution, residual = factor * unit, self._b - factor * image
        self._promising, self._least = self._solution, self._space.dot(residual, residual)
        self._milestone = self._least
        self._note_true(self._solution, self._least)
        self._open = self._active = self._open & (self._least > self._goal)
        return residual

    def _use(self, precondition: Matvec | None) -> None:
        self._precondition = precondition and Normalised(self._space, precondition)

    def _restart(self, residual: Any) -> None:
        """Start the method afresh, to correct `_solution`, which has this residual."""
        self._method = self._kind(self._space, self._times, self._precondition, residual)

    def _iterate(self) -> Any:
        return self._solution + self._method.correction

    def _step(self) -> bool:
        """Take one step, and return True, unless the step shows that the system needs the other method."""
        xp, method = self._xp, self._method
        if isinstance(method, ConjugateGradients):
            is_first, curvature = self._times.shrink is None, method.look_ahead(self._active)
            if is_first:
                self._close_not_finite()
            if (self._active & (curvature <= 0)).any() and self._is_indefinite(method.direction, curvature):
                self._change_to_minres()
                return False
        method.advance(self._active)
        self._steps += 1
        # It is left alone past the relative goal, so that the units of b cannot decide between success and failure.
        is_best = (method.squared < self._least) & (self._least > self._relative_goal)
        self._promising = xp.where(is_best, self._iterate(), self._promising)
        self._least = xp.where(is_best, method.squared, self._least)
        self._active = self._active & (method.squared > self._target)
        return True

    def _examined(self) -> diagnosis.Examination:
        self._examination = self._examination or diagnosis.examine(self._space, self._times, self._b)
        return self._examination

    def _rounding(self) -> Any:
        """The size below which an eigenvalue is lost in the rounding errors of a product."""
        return _ROUNDINGS * self._precision * self._examined().gain

    def _is_indefinite(self, direction: Any, curvature: Any) -> bool:
        """Whether conjugate gradients must give way. They are left the singular systems, which they expose sooner."""
        is_negative = curvature < -self._rounding() * self._space.dot(direction, direction)
        is_unsymmetric = self._examined().asymmetry > diagnosis.CLEARLY_UNSYMMETRIC
        return bool((self._active & ~is_unsymmetric & (is_negative | (curvature == 0))).any())

    def _change_to_minres(self) -> None:
        # Conjugate gradients may have gone far astray just before they met the negative curvature.
        self._kind, self._solution = Minres, self._xp.where(self._active, self._promising, self._iterate())
        self._restart(self._b - self._times(self._solution))
        self._begin_review()

    # The true residual.

    def _note_true(self, solution: Any, squared: Any) -> None:
        is_best = squared < self._least_true
        self._best = self._xp.where(is_best, solution, self._best)
        self._least_true = self._xp.where(is_best, squared, self._least_true)

    def _verify(self, solution: Any = None) -> tuple[Any, Any]:
        """The true residual of a solution, by default of the present iterate, and its norm."""
        solution = self._iterate() if solution is None else solution
        if self._anchor is None:
            residual = self._b - self._times(solution)
        else:  # The difference is small, and so are the rounding errors of its product.
            residual = self._anchor[1] - self._times(solution - self._anchor[0])
        squared = self._space.dot(residual, residual)
        self._note_true(solution, squared)
        return residual, squared

    def _refine(self, residual: Any, squared: Any) -> None:
        """After a run of the method: start another for the systems that miss their goal, while that still helps."""
        xp = self._xp
        if self._precise_times:
            drift = self._space.dot(residual - self._method.residual, residual - self._method.residual)
            # Rounding the solution itself to float32 leaves about a tenth of a product's errors.
            is_in_reach = (4 * drift > self._relative_goal) & (drift <= _SLACK**2 * self._relative_goal)
            if (self._open & is_in_reach & (squared > self._relative_goal)).any():
                residual, squared = self._anchor_precisely(self._precise_times, residual)
        self._is_at_floor = self._is_at_floor | self._open
        self._open = self._active = self._open & (squared > self._goal) & (2 * squared < self._refined)
        # Rounding sets a floor under the true residual, so a run that went far below it would be wasted.
        self._refined, self._target = squared, xp.maximum(self._goal / 2, squared / 100)
        self._solution, self._milestone, self._idle = self._iterate(), squared, xp.zeros_like(self._idle)
        self._checked_at, self._next_check = self._steps, self._steps + _NEXT_CHECK
        self._restart(residual)

    def _anchor_precisely(self, precise_times: Matvec, rough: Any) -> tuple[Any, Any]:
        """The present iterate's residual without a product's rounding errors, from which later ones are computed."""
        xp, dot, solution, shrink = self._xp, self._space.dot, self._iterate(), self._times.shrink
        residual = self._b - precise_times(solution * shrink) * shrink
        squared, noise = dot(residual, residual), dot(residual - rough, residual - rough)
        self._anchor, self._precise_times = (solution, residual), None
        self._least_true = xp.where(self._open, math.inf, self._least_true)  # It held those errors.
        self._note_true(solution, squared)
        self._refined = xp.full_like(squared, math.inf)
        # Users check a solution in float32, so the goal leaves room for the errors that they will see, if it can.
        with_room = self._relative_goal - 1.1 * noise
        self._goal = xp.where(with_room > self._relative_goal / 16, xp.minimum(self._goal, with_room), self._goal)
        return residual, squared

    def _check(self) -> None:
        """Compare the method's residual with the true one, and close the systems that can no longer converge."""
        method, (residual, squared) = self._method, self._verify()
        drift = self._space.dot(residual - method.residual, residual - method.residual)
        is_noisy = self._active & ~(drift <= 9 * self._tolerance)
        if self._max_iter is not None:  # A partial result is worth improving down to the noise.
            is_noisy = is_noisy & ~(drift <= self._least)
        # One wild step leaves a drift that a restart removes. If it comes back, the solution itself is too large.
        stalled, self._is_suspect = (is_noisy & self._is_suspect) | self._is_stuck(residual), is_noisy
        self._stalled = self._stalled | stalled
        self._open = self._open & ~stalled
        self._active = self._active & ~stalled & (is_noisy | (drift <= method.squared))
        self._next_check = self._steps + max(min(_NEXT_CHECK, self._steps), self._steps // 20)
        is_lost = self._stalled & ~self._may_be_solved() & ~self._is_near()
        if self._max_iter is None and is_lost.any():
            self._active = self._xp.zeros_like(self._active)  # The solve will raise, so more steps would be wasted.
        elif not self._active.any():
            self._refine(residual, squared)
        elif (is_noisy & self._active).any():
            self._solution, self._next_check = self._iterate(), self._steps + _REPEATED_CHECK
            self._restart(residual)

    def _standing(self) -> Any:
        """The residual by which progress is judged: the least so far, for as long as that is kept up to date."""
        return self._xp.where(self._may_be_solved(), self._method.squared, self._least)

    def _is_stuck(self, residual: Any) -> Any:
        """Which of the active systems have gone too long without progress, given what is known of their matrices."""
        xp, dot = self._xp, self._space.dot
        progress = self._standing()
        has_halved = 4 * progress <= self._milestone
        self._milestone = xp.where(has_halved, progress, self._milestone)
        self._idle = xp.where(has_halved, 0, self._idle + (self._steps - self._checked_at))
        self._checked_at = self._steps
        is_idle = self._active & (self._idle >= _FIRST_CHECK)
        if not is_idle.any():
            return is_idle
        is_stuck = self._idle >= (self._patience if self._max_iter is None else math.inf)
        for asymmetry, patience in _PATIENCE_BY_ASYMMETRY.items():
            is_stuck = is_stuck | ((self._examined().asymmetry > asymmetry) & (self._idle >= patience))
        if self._kind is Minres:  # On a singular system it settles at a residual that leads into the null space.
            direction = self._precondition(residual) if self._precondition else residual
            image = self._times(direction)
            is_stuck = is_stuck | (dot(image, image) <= self._rounding() ** 2 * dot(direction, direction))
        return is_idle & is_stuck

    # The preconditioner.

    def _largest_log(self, ratio: Any) -> float:
        """The greatest logarithm of a ratio of norms, among the active systems."""
        return math.log(max(1.0, self._xp.where(self._active, ratio, 1).max().item())) / 2

    def _begin_review(self) -> None:
        self._reviewed_from, self._last_review = self._steps, (self._steps, self._standing())
        self._next_review = self._steps + _FIRST_REVIEW if self._preconditioning else math.inf

    def _review(self) -> None:
        """Foretell the steps that are left from the recent progress, and ask for a better preconditioner."""
        assert self._preconditioning
        taken, standing = self._steps - self._reviewed_from, self._standing()
        decay = self._largest_log(standing / self._target)
        (then, standing_then), self._last_review = self._last_review, (self._steps, standing)
        self._next_review = self._steps + taken
        if not 0 < decay < math.inf or self._steps == self._max_iter:
            return
        if self._examination and (self._examination.asymmetry > diagnosis.CLEARLY_UNSYMMETRIC).any():
            return
        achieved = -math.log(self._xp.where(self._active, standing / standing_then, 0).max().item() or 1) / 2
        # A residual that has not fallen yet says only that many steps are left, so the forecast has a limit.
        expected = min((self._steps - then) * decay / max(achieved, 1e-9), 8 * max(taken, decay))
        if better := self._preconditioning.better(decay, taken, expected, self._kind is ConjugateGradients):
            self._use(better)
            self._solution = self._iterate()
            self._restart(self._method.residual)
            self._idle = self._xp.zeros_like(self._idle)
            self._checked_at, self._next_check = self._steps, self._steps + _FIRST_CHECK
            self._begin_review()

    # The outcome.

    def _show(self, progress: Progress) -> None:
        residual = self._xp.where(self._open, self._least / self._size, 0).max().item() ** 0.5
        goal = min(0.5, max(self._eps, self._precision))
        done = math.log(min(1.0, max(residual, goal))) / math.log(goal)
        progress.move_to(done, f"step {self._steps}, residual {max(residual, goal):.1e} of {self._eps:g}")

    def _may_be_solved(self) -> Any:
        """Which systems have been taken as far as they were asked to go, or as rounding lets them."""
        return (self._least <= self._relative_goal) | self._is_at_floor

    def _is_solved(self) -> Any:
        allowed = self._xp.where(self._may_be_solved(), self._tolerance, self._relative_goal)
        return (self._least_true <= allowed) | ~self._is_finite

    def outcome(self) -> Any:
        """The solution in the user's units. It raises or warns if that is not good enough."""
        xp = self._xp
        if self._times.shrink is None:
            self._first_product(self._b)
        is_cut_short = self._open if self._steps == self._max_iter and self._steps else None
        if is_cut_short is not None and is_cut_short.any():
            last, last_squared = self._iterate(), self._verify()[1]
        else:
            is_cut_short = None
        if not self._is_solved().all():
            self._verify(self._promising)
        solution, squared, failed = self._best, self._least_true, ~self._is_solved()
        if is_cut_short is not None:  # The last iterate is the nearest to the solution, whatever its residual.
            takes_last = failed & is_cut_short & xp.isfinite(last_squared)
            solution, squared = xp.where(takes_last, last, solution), xp.where(takes_last, last_squared, squared)
        if failed.any():
            self._complain(squared, failed)
        shrink = self._times.shrink
        return xp.where(self._is_finite, solution * shrink * (self._scale * shrink), math.nan)

    def _complain(self, squared: Any, failed: Any) -> None:
        has_given_up = failed & ~self._open
        blamed = has_given_up if self._max_iter is None and has_given_up.any() else failed
        worst = (squared / self._size)[blamed].max().item() ** 0.5
        found = (
            f"solve did not converge: after {self._steps} iterations the residual is {worst:.3g} of the "
            f"right-hand side, and eps is {self._eps:g}."
        )
        if self._max_iter is not None and not has_given_up.any():
            return warn(f"{found} The result is partial. Use a larger max_iter, alpha or eps.")
        asymmetry = self._examined().asymmetry[blamed].max().item()
        is_users = self._preconditioning is not None and self._preconditioning.is_users
        cause = diagnosis.cause(asymmetry, dtype_of(self._b), is_users)
        if self._max_iter is None:
            raise RuntimeError(f"{found} {cause} For a partial result, give max_iter.")
        warn(f"{found} {cause} The result is partial.")

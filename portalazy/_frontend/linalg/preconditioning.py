"""Chooses a solve's preconditioner: none, a factor of low rank, neighbours on top of that, or a sketch.

One is made only when it is expected to save more work than it takes. The forecast comes from the decay of the pivots,
and from the steps so far. Work is estimated and never timed, so the same call always makes the same choice. Its unit
is one multiply-add in a large matrix product.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from portalazy._frontend.inputs import complex_arrays
from portalazy._frontend.linalg import low_rank, neighbours
from portalazy._frontend.linalg.entries import Entries
from portalazy._frontend.linalg.formula_operators import Execution, MatrixOperator, work_of
from portalazy._frontend.linalg.grouping import Grouping
from portalazy._frontend.linalg.low_rank import COLUMNS_AT_ONCE, PivotedCholesky
from portalazy._frontend.linalg.operators import Matvec, Shifted

_MOST_BYTES, _MOST_RANK = 2**30, 2048  # Of a factor.
_LEAST_BLOCK, _MOST_BLOCK = 64, 256  # Pivots that are drawn at once.
_FEWEST_FOR_ENTRIES = 512  # A smaller system is sketched, which takes fewer kernels, and can take all its eigenvalues.
_WORK_OF_A_STEP, _WORK_OF_A_START = 1e7, 2e8  # In Python: for any step, and for making any preconditioner.
_WORK_OF_A_READ = 12  # For each number in an array that no cache holds.
# For each number of neighbours, the typical steps in which the residual then falls by a factor of e.
_STEPS_WITH_NEIGHBOURS = {15: 4.0, 31: 2.0, 63: 1.4}
_MOST_LEFT = 0.7  # A factor that leaves more of the trace than this is of no use.
_SAFETY = 3  # How many times its own work a guess must promise to save.


@dataclass
class Made:
    """What has been made so far for one matrix. The solves of its derivatives start from this."""

    grouping: Grouping | None = None
    inverse: Matvec | None = None  # For arrays (B, n, C).
    scales: Any = None  # (B, N): they bring the system's diagonal to 1.
    noise: Any = None  # (B, N): alpha, in those units.
    diagonal: Any = None  # (B, N): that of the matrix without alpha, in those units.
    cholesky: PivotedCholesky | None = None
    has_read_entries: bool = False
    can_read_entries: bool = True
    is_final: bool = False  # Nothing better can be made from the entries.
    rank: int = 0  # With `neighbour_count`, that of an `inverse` which has neighbours.
    neighbour_count: int = 0
    density: float = 1.0
    sketched_rank: int = 0
    sketched_gain: float = 1.0
    has_sketched_in_vain: bool = False


def _next_block(rank: int) -> int:
    """How many pivots to draw next: about half as many as the factor has."""
    return min(_MOST_BLOCK, max(_LEAST_BLOCK, rank // (2 * _LEAST_BLOCK) * _LEAST_BLOCK))


class Automatic:
    """The `Preconditioning` of one solve with `preconditioner="auto"`. It adds to what is `made`."""

    is_users = False

    def __init__(self, made: Made, execution: Execution, system: Shifted, b: Any) -> None:
        self._execution, self._library, self._system, self._b = execution, execution.library, system, b
        self._dtype = self._library.admit(b)[1]
        if made.grouping is None or not made.grouping.fits(b):
            vars(made).update(vars(Made(Grouping(self._library.xp, system, b))))
        assert made.grouping is not None
        self._made = made
        self._grouping: Grouping = made.grouping
        self._rows: int = self._grouping.count * self._grouping.unknowns
        self._columns: int = math.prod(b.shape) // max(1, self._rows)
        self._most_rank: int = min(_MOST_RANK, _MOST_BYTES // max(1, self._rows * b.dtype.itemsize))

    def first(self, decay: float) -> Matvec | None:
        if self._made.inverse is None and self._rows >= _FEWEST_FOR_ENTRIES:
            self.better(decay, 0, _SAFETY / 2, True)  # Half a step is little to lose.
        return self._for_the_solver()

    def better(self, decay: float, taken: int, expected: float, is_definite: bool) -> Matvec | None:
        made, before, xp = self._made, self._made.inverse, self._library.xp
        has_entries = (
            isinstance(self._system.operator, MatrixOperator) and self._grouping.unknowns >= _FEWEST_FOR_ENTRIES
        )
        try:
            with self._execution.restored():
                if not (is_definite and has_entries and made.can_read_entries):
                    if taken:
                        self._sketch(expected)
                elif not made.has_read_entries:
                    self._factorise(decay, expected)
                elif made.neighbour_count and not made.is_final:
                    self._escalate(expected)
                elif not made.is_final:
                    self._add_neighbours(decay, self._tempered(decay, taken, expected))
        except (np.linalg.LinAlgError, xp.linalg.LinAlgError, getattr(xp, "OutOfMemoryError", MemoryError)):
            # The solve can go on without, and if the matrix is at fault, it will say so.
            made.is_final, made.cholesky, made.sketched_rank = True, None, _MOST_RANK
            made.has_read_entries = True
        return None if made.inverse is before else self._for_the_solver()

    def _for_the_solver(self) -> Matvec | None:
        inverse, grouping = self._made.inverse, self._grouping
        return inverse and (lambda array: grouping.ungrouped(inverse(grouping.grouped(array)), array.shape))

    # Estimates of work.

    @cached_property
    def _product(self) -> float:
        is_negligible = self._rows * self._grouping.unknowns * (100 + self._columns) < _WORK_OF_A_STEP / 10
        return 0 if is_negligible else self._grouping.count * self._system.work(self._columns)

    def _with_skipping(self, work: float) -> float:
        """A reduction over a narrow kernel visits only a few times as many pairs as matter."""
        if self._execution.tolerance == 0:
            return work
        return min(work, max(4 * self._made.density * work, 3e4 * self._rows))

    def _step(self, rank: int = 0, count: int = 0) -> float:
        """The work of a step, with a factor of this rank and this many neighbours."""
        of_factor = 4 * rank * (_WORK_OF_A_READ + self._columns)
        of_vectors = (20 + 5 * count) * _WORK_OF_A_READ * self._columns
        return _WORK_OF_A_STEP + self._with_skipping(self._product) + self._rows * (of_factor + of_vectors)

    def _factorising(self, rank: int) -> float:
        return self._rows * rank * (400 + 1.5 * rank) + self._grouping.count * 4 * rank**3

    def _regressing(self, count: int, rank: int) -> float:
        return _WORK_OF_A_START + self._rows * count * (2200 * count + 200 * rank)

    def _sketching(self, rank: int) -> float:
        passes = 1 if rank == self._grouping.unknowns else 2
        products = passes * -(-rank // COLUMNS_AT_ONCE) * (_WORK_OF_A_STEP + self._sketch_product)
        return (
            _WORK_OF_A_START + products + self._rows * rank * (1000 + 20 * rank) + self._grouping.count * 40 * rank**3
        )

    @cached_property
    def _sketch_product(self) -> float:
        return self._grouping.count * self._system.work(COLUMNS_AT_ONCE)

    @staticmethod
    def _steps(decay: float, excess: float) -> float:
        """The steps of conjugate gradients, if the eigenvalues lie between 1 and `1 + excess`."""
        return decay * math.sqrt(1 + excess) / 2

    def _tempered(self, decay: float, taken: int, expected: float) -> float:
        """The expected steps, limited by what the pivots have shown. A good factor's first steps may show no gain."""
        cholesky = self._made.cholesky
        return min(expected, max(taken, self._steps(decay, cholesky.excess) - taken)) if cholesky else expected

    # A matrix whose entries can be read.

    def _entries(self, scales: Any) -> Entries:
        assert isinstance(self._system.operator, MatrixOperator)
        return Entries(self._library, self._system.operator.formula, self._grouping, scales, self._dtype)

    def _normalised(self, inverse: Matvec) -> Matvec:
        """The inverse of the system, from that of the system with a diagonal of 1."""
        scales = self._made.scales[..., None]
        scales = scales / self._library.xp.amax(scales, axis=-2, keepdims=True)
        return lambda vectors: scales * inverse(scales * vectors)

    def _factorise(self, decay: float, expected: float) -> None:
        made, xp = self._made, self._library.xp
        if _SAFETY * (_WORK_OF_A_START + self._factorising(_LEAST_BLOCK)) > expected * self._step():
            return
        made.has_read_entries = True
        ones = xp.ones_like(self._b.real)
        alpha = self._grouping.grouped(self._system.alpha * ones)[..., 0]
        diagonal = self._entries(xp.ones_like(alpha)).diagonal()
        scales = (diagonal + alpha) ** -0.5
        if not (xp.isfinite(scales) & (scales > 0)).all():
            made.can_read_entries = False
            return
        made.scales, made.noise, made.diagonal = scales, alpha * scales * scales, diagonal * scales * scales
        entries, cholesky = self._entries(scales), PivotedCholesky(made.diagonal, made.noise)
        is_useful = bool((diagonal >= 0).all()) and self._grow(entries, cholesky, decay)
        made.is_final = not cholesky.is_symmetric
        if cholesky.rank:
            made.noise = xp.maximum(made.noise, low_rank.beside(cholesky.least_noise, made.noise))
        if not is_useful:
            if scales.max() > 1.5 * scales.min():
                made.inverse = self._normalised(lambda vectors: vectors)
            return
        made.cholesky = cholesky
        if cholesky.correlation > 3:  # Otherwise what is left may be well conditioned, whatever the noise.
            self._add_neighbours(decay, self._steps(decay, cholesky.excess))
        if not made.neighbour_count:
            made.inverse = self._normalised(cholesky.inverse())

    def _grow(self, entries: Entries, cholesky: PivotedCholesky, decay: float) -> bool:
        """Grow the factor for as long as that pays, and return whether it is of any use."""
        most, count = min(self._most_rank, entries.size // 2), _LEAST_BLOCK
        while cholesky.rank + count <= most:
            rank, excess, share_left = cholesky.rank, cholesky.excess, cholesky.share_left
            if not cholesky.grow(entries, count):
                return False
            self._made.density = cholesky.density
            count = _next_block(cholesky.rank)
            if cholesky.is_exhausted(entries) or cholesky.excess < 1:
                break
            # A smooth kernel's eigenvalues fall ever faster, which no forecast shows early on. So a little is ventured.
            ventured = 2 * self._step()
            if cholesky.share_left < share_left / 2:
                ventured += self._regressing(31, 0)
            is_cheap = self._factorising(cholesky.rank + count) <= ventured
            if cholesky.share_left < 0.9 * share_left and (is_cheap or not rank):
                continue
            power = math.log(excess / cholesky.excess) / math.log(cholesky.rank / rank) if rank else 0
            if not self._more_rank_pays(entries, cholesky, power, most, decay):
                break
        return cholesky.share_left < _MOST_LEFT

    def _more_rank_pays(
        self, entries: Entries, cholesky: PivotedCholesky, power: float, most: int, decay: float
    ) -> bool:
        """Whether some higher rank beats stopping here, if the eigenvalues go on falling as this power of the rank."""

        def total(rank: int) -> float:
            steps = self._steps(decay, cholesky.excess * (cholesky.rank / rank) ** max(0, power))
            return self._factorising(rank) - self._factorising(cholesky.rank) + steps * self._step(rank)

        higher = min(total(min(most, cholesky.rank * growth // 2)) for growth in (3, 4, 6, 8))
        return higher < total(cholesky.rank) and higher < self._best_neighbours(entries, cholesky.rank, decay)[0]

    def _best_neighbours(self, entries: Entries, rank: int, decay: float) -> tuple[float, int, int]:
        """The least work of finishing with neighbours, and the number of neighbours and the rank that it takes."""
        if self._dtype in complex_arrays.STORAGE:  # Kernels take no complex sparse matrix.
            return math.inf, 0, 0
        search = self._with_skipping(self._grouping.count * work_of(neighbours.search(entries, 1)))

        def option(count: int, steps: float) -> tuple[float, int, int]:
            # Each column of the factor makes every block dearer, so only the first are kept.
            per_column = self._regressing(count, 1) - self._regressing(count, 0)
            affordable = (3 * self._step() + self._factorising(rank)) / per_column
            kept = min(rank, max(1, int(affordable) // _LEAST_BLOCK) * _LEAST_BLOCK)
            return search + self._regressing(count, kept) + steps * decay * self._step(kept, count), count, kept

        return min(option(*each) for each in _STEPS_WITH_NEIGHBOURS.items())

    def _add_neighbours(self, decay: float, expected: float) -> None:
        made = self._made
        entries, rank = self._entries(made.scales), made.cholesky.rank if made.cholesky else 0
        work, count, kept = self._best_neighbours(entries, rank, decay)
        if work + self._regressing(count, kept) / 2 < expected * self._step(rank):  # The forecast may be too high.
            # The sum copies the columns, so that they have no gaps.
            self._regress(entries, made.cholesky.factor[..., :kept] + 0 if made.cholesky else None, count, kept)

    def _regress(self, entries: Entries, factor: Any, count: int, rank: int) -> None:
        made = self._made
        made.inverse = self._normalised(neighbours.inverse(self._execution, entries, made.noise, factor, count))
        made.rank, made.neighbour_count, made.cholesky = rank, count, None

    def _escalate(self, expected: float) -> None:
        """Start again with a higher rank and more neighbours, where those so far have done less than was forecast.

        That is so for a smooth kernel with next to no noise, whose neighbours do not screen the other points.
        """
        made, most = self._made, min(self._most_rank, self._grouping.unknowns // 2) // _LEAST_BLOCK * _LEAST_BLOCK
        budget = expected * self._step(made.rank, made.neighbour_count) / _SAFETY
        count = min(2 * made.neighbour_count + 1, 31 if made.rank and made.rank < most else 63)
        ranks = [min(most, made.rank << doublings) for doublings in range(1, 6)]
        affordable = [rank for rank in ranks if self._factorising(rank) + self._regressing(count, rank) <= budget]
        if not affordable or (affordable[-1], count) <= (made.rank, made.neighbour_count):
            return
        entries, cholesky = self._entries(made.scales), PivotedCholesky(made.diagonal, made.noise)
        while cholesky.rank < affordable[-1]:
            if not cholesky.grow(entries, min(_next_block(cholesky.rank), affordable[-1] - cholesky.rank)):
                made.is_final = True
                return
            if cholesky.is_exhausted(entries) or cholesky.excess < 1:
                made.inverse, made.is_final = self._normalised(cholesky.inverse()), True
                return
        self._regress(entries, cholesky.factor, count, cholesky.rank)

    # Any other operator.

    def _sketch(self, expected: float) -> None:
        made, grouping, system = self._made, self._grouping, self._system
        if system.batch != grouping.batch:  # The operator of a derivative under vmap.
            return
        budget = expected * self._step() / (_SAFETY * (5 if made.has_sketched_in_vain else 1))
        if budget < _WORK_OF_A_START:
            return
        most = min(self._most_rank, grouping.unknowns)
        ranks = [min(most, COLUMNS_AT_ONCE << doublings) for doublings in range(7)]
        rank = max((rank for rank in ranks if self._sketching(rank) <= budget), default=0)
        if rank <= made.sketched_rank:
            return
        if system.takes_any_width:
            product, shape = system.bind(), (*grouping.batch, grouping.unknowns, COLUMNS_AT_ONCE)
        else:
            product = system.stacked(COLUMNS_AT_ONCE).bind()
            shape = (COLUMNS_AT_ONCE, *grouping.batch, *self._b.shape[-2:])

        def times(vectors: Any) -> Any:
            return grouping.grouped(product(grouping.ungrouped(vectors, shape)))

        inverse, gain = low_rank.sketched(times, grouping.grouped(self._b), rank)
        # A new preconditioner restarts the method, so it must at least halve the steps.
        made.sketched_rank, made.has_sketched_in_vain = rank, gain < 4 * made.sketched_gain
        if not made.has_sketched_in_vain or rank == grouping.unknowns:
            made.inverse, made.sketched_gain = inverse, gain

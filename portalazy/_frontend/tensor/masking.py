"""A lazy tensor's mask: the patterns and conditions that a pair must meet to take part in a reduction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from portalazy._frontend import mask_terms
from portalazy._frontend.inputs.array_types import is_sparse
from portalazy._frontend.inputs.clusters import swap_axes
from portalazy._frontend.inputs.patterns import Condition, Pattern, Structure, operand_text
from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor import picture
from portalazy._frontend.tensor.description import described
from portalazy._sparsity import keops_ranges


class _Assigned(Pattern):
    """A pattern that was set as `K.ranges`. `shown` is what reading `K.ranges` returns."""

    def __init__(self, pattern: Pattern, shown: Any) -> None:
        self.pattern, self.shown, self._frame = pattern, shown, pattern._frame

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return self.pattern._structures(rows, columns)

    def _transposed(self) -> Pattern:
        transposed = self.pattern._transposed()
        if isinstance(self.shown, Pattern) or is_sparse(self.shown):
            return _Assigned(transposed, transposed)
        shown = list(map(swap_axes, self.shown)) if mask_terms.is_per_entry(self.shown) else swap_axes(self.shown)
        return _Assigned(transposed, shown)

    def __repr__(self) -> str:
        return repr(self.pattern)

    def _drawn_sizes(self) -> tuple[int, int]:
        return self.pattern._drawn_sizes()


def mask_text(terms: Sequence[Pattern | Condition]) -> str:
    """The terms of a mask, joined by `&`. A condition numbers its arrays by itself, apart from the formula."""
    if len(terms) == 1 and isinstance(terms[0], Pattern):
        return repr(terms[0])
    texts = [operand_text(term) if isinstance(term, Pattern) else f"({described(term.holds)})" for term in terms[:4]]
    return " & ".join(texts + ["..."] * (len(terms) > len(texts)))


class Masking(Symbolic):
    def masked(self, mask: Any) -> Self:
        """The same formula, in which the pairs outside `mask` are absent from every reduction.

        `mask` is a pattern of `portalazy.masks`, a sparse (M, N) matrix, a tuple of ranges, a boolean (..., M, N)
        array or a lazy condition. It stays through later operations, and masks that meet intersect.
        """
        return self._with(mask_terms.masked(self._library, self._formula, mask))

    def _repr_html_(self) -> str | None:
        """A small picture, which notebooks show."""
        return picture.of_matrix(self._library, self._formula, repr(self))

    @property
    def ranges(self) -> Any:
        """PyKeOps's six arrays of block sparsity, or None. A list of such tuples has one for each batch entry.

        Setting them replaces this tensor's ranges, and leaves what `masked` has added.
        """
        frame = self._formula.frame
        assigned = [term for term in frame.mask if isinstance(term, _Assigned)]
        if not assigned or all(term.shown is assigned[0].shown for term in assigned):
            return assigned[0].shown if assigned else None
        both = assigned[0].pattern
        for term in assigned[1:]:
            both &= term.pattern
        if both._frame.batch or frame.rows is None or frame.columns is None:
            return both
        memory = frame.memory or self._library.default_memory()
        return tuple(map(memory.adopt, keops_ranges.to_six(both._intervals(*frame.sizes))))

    @ranges.setter
    def ranges(self, value: Any) -> None:
        frame = self._formula.frame
        others = tuple(term for term in frame.mask if not isinstance(term, _Assigned))
        cleared = self._formula._replace(frame=frame._replace(mask=others))
        self._formula = (
            cleared
            if value is None
            else mask_terms.within(self._library, cleared, _Assigned(mask_terms.pattern_of(value), value))
        )

"""Trials: the variations of a case that need no new kernel, namely sizes, kinds of data, splits and ways to pass
arrays.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from portalazy.conformance.cases import Case

# "ties" are whole numbers, so zeros and equal values abound. "special" puts each special value against each other
# one. "sprinkled" hides NaN and infinities among ordinary columns, and "stray" among ordinary rows.
Data = Literal["ordinary", "ties", "special", "sprinkled", "stray"]
Spelling = Literal["Vi", "indexed", "strided", "numpy"]

_NAN, _INF = float("nan"), float("inf")
SPECIAL = (_NAN, _INF, -_INF, 0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -2.5)
# The variants of "sprinkled" data. Each lists slices of the reduced axis, with the value to put there.
SPRINKLES: tuple[tuple[tuple[tuple[int | None, ...], float], ...], ...] = (
    (((0, 1), _NAN),),
    (((2, 3), _NAN), ((-1, None), _NAN), ((1, 2), -_INF)),
    (((0, 1), -_INF),),
    (((1, 2), _INF), ((-1, None), -_INF)),
    (((0, -1), _INF),),
    (((0, None), _INF),),
    (((0, None), _NAN),),
)

# The reference holds every pair, so a trial that is long on one axis keeps the other short.
_MOST_PAIRS = 6000


@dataclass(frozen=True)
class Trial:
    """One run of a case: the lengths of the kept and the reduced axis, and the highest derivative to check."""

    kept: int
    reduced: int
    order: int
    data: Data = "ordinary"
    variant: int = 0  # Into SPECIAL or SPRINKLES.
    spelling: Spelling = "Vi"
    splits: int | None = None
    strips: int | None = None
    must_skip: bool = False  # Whether its walks of a tree have to leave pairs out.

    def __str__(self) -> str:
        words = [f"{self.kept} kept x {self.reduced} reduced"]
        if self.data != "ordinary":
            words.append(self.data if self.data in ("ties", "stray") else f"{self.data} {self.variant}")
        if self.spelling != "Vi":
            words.append(self.spelling)
        if self.splits:
            words.append(f"{self.splits} splits, {self.strips} strips")
        return ", ".join(words)


def order_of(case: Case) -> int:
    """The highest derivative that the case asks for and that all its formulas allow."""
    return min(case.order, *(formula.order for formula in case.subject.formulas))


def trials(case: Case, rows: int, tile: int) -> Iterator[Trial]:
    """The case's trials. `rows` is the size of a group and `tile` that of a column tile, in the case's real plan."""
    subject, reduction = case.subject, case.subject.reduction
    order = order_of(case)
    if subject.sizes:
        for size in subject.sizes:
            # Splitting the columns shortens the very sums that these sizes are meant to make long.
            yield Trial(*size, order, splits=1, strips=1)
            yield Trial(*size, 0)
        return
    on_edges = _around_edges(rows, tile, order, len(subject.formulas) > 1)
    for trial in dict.fromkeys(_for_a_tree(order) if subject.walks_a_tree else on_edges):
        if trial.spelling == "numpy" and any(formula.torch_only for formula in subject.formulas):
            trial = replace(trial, spelling="Vi")
        if reduction.is_constant_over_one_column and trial.reduced == 1:
            yield replace(trial, order=0)
        else:
            yield replace(trial, reduced=max(trial.reduced, reduction.fewest))


def _around_edges(rows: int, tile: int, order: int, packed: bool) -> Iterator[Trial]:
    """Sizes just below, at and above a group and a tile, and then special data. `packed` means several formulas."""
    yield Trial(rows + 1, max(3, min(tile + 1, _MOST_PAIRS // rows)), order)
    yield Trial(rows - 1, 3, 0, spelling="numpy")
    yield Trial(rows, 2, 0)
    yield Trial(3, tile - 1, 0)
    yield Trial(2, tile, 0)
    # A column's gradient runs over the transpose, where the columns fill the groups and the rows the tiles.
    yield Trial(3, max(rows, tile) + 1, min(order, 1), spelling="indexed")
    yield Trial(max(2 * rows, tile) + 3, 5, min(order, 1), spelling="strided", splits=7, strips=2)
    yield Trial(4, 2 * tile + 3, min(order, 1), splits=3, strips=1)
    yield Trial(1, 1, min(order, 1))
    yield Trial(0, 3, min(order, 1))
    yield Trial(3, 0, min(order, 1))
    yield Trial(9, 13, order, "ties")
    if packed:
        # Over one column a sum is the formula itself, so one NaN cannot hide the other values.
        yield from (Trial(2 * len(SPECIAL), 1, 0, "special", variant) for variant in range(len(SPECIAL)))
        return
    for splits in (1, 3):
        yield Trial(5, 2 * tile + 3, 0, "ties", splits=splits, strips=1)
        for variant in range(len(SPRINKLES)):
            yield Trial(9, tile + 3, 0, "sprinkled", variant, splits=splits, strips=1)


def _for_a_tree(order: int) -> Iterator[Trial]:
    """Enough columns that every row has near ones, in trees that are full, and just over and under that."""
    yield Trial(257, 259, order, must_skip=True)
    yield Trial(129, 128, 0, spelling="numpy")
    yield Trial(5, 127, 0, spelling="strided")
    yield Trial(0, 9, 0)
    yield Trial(3, 0, 0)
    yield Trial(70, 200, order, "ties")
    yield Trial(70, 129, 0, "stray")
    yield from (Trial(70, 129, 0, "sprinkled", variant) for variant in range(len(SPRINKLES)))

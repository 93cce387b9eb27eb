"""The kinds of record: an input's samples, a formula and a reduction, each with its dense reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

# "reduced" is a row or a column, whichever the case reduces over.
Role = Literal["row", "column", "parameter", "reduced"]

# In place of a dtype's name: float32 or float64, as the case says.
REAL = "real"


@dataclass(frozen=True)
class Input:
    """One input array, whose samples lie between `low` and `high`.

    Samples are multiples of a small step, so that the sum of two is exact. A jump, a tie or a rounding then falls on
    the same side in the kernel and in the float64 reference. With `coarse` the step is larger, and short sums of
    products are exact too.
    """

    role: Role
    low: float = -2
    high: float = 2
    width: int = 1
    dtype: str = REAL
    coarse: bool = False
    special: bool = True  # Whether the result is defined when it holds NaN or an infinity.
    lazy: bool = True  # False hands the formula the plain (..., N, width) array.
    placement: str | None = None


@dataclass(frozen=True)
class Formula:
    """A formula and its dense reference.

    `lazy` takes a LazyTensor for each input. `dense` takes float64 or int64 tensors of shape (..., M, N, width).
    """

    name: str
    inputs: tuple[Input, ...]
    lazy: Callable[..., Any]
    dense: Callable[..., Any] | None = None  # None where torch has the same spelling and the same meaning.
    dtype: str = REAL  # Of the formula's value.
    order: int = 2  # The highest derivative that is well conditioned on these samples.
    torch_only: bool = False  # Whether `lazy` calls torch's functions, which take no NumPy formula.

    @property
    def needs_float64(self) -> bool:
        return any(spec.dtype == "float64" for spec in self.inputs)


@dataclass(frozen=True)
class Reduction:
    """A reduction `lazy(K, dim, *inputs)` and its reference `dense(K, *inputs)`, which always reduces axis -2."""

    name: str
    lazy: Callable[..., Any]
    dense: Callable[..., Any]
    inputs: tuple[Input, ...] = ()
    # Takes the arguments of `lazy`, and gives the plan, from which the trials take the sizes of a group and a tile.
    explain: Callable[..., Any] = lambda formula, dim, *inputs: formula.explain("sum", dim=dim)
    fewest: int = 0  # The shortest reduced axis that it accepts.
    is_constant_over_one_column: bool = False  # Its derivatives are then zero, and have no relative error.

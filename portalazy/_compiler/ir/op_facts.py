"""The columns of the table of operations: everything that the compiler can know about an operation.

A row must get its `kind`, its code, its `derivative` and its `care` right. The other columns default to "nothing is
known", and filling one in lets a pass make kernels faster.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, Flag, IntEnum, auto

from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.interval import Interval


class Kind(Enum):
    """What an operation takes and gives. The first five are elementwise, and `ops.apply` builds them."""

    NUMERIC = "numbers of any type; conditions count as 0 and 1"
    REAL = "floats; other types are converted"
    COMPARISON = "numbers, giving a condition"
    LOGIC = "conditions"
    CHOICE = "a condition, then values of any type"
    CONVERSION = "one operand, giving its values in another type or width"
    VECTOR = "vectors, whose entries it moves or combines"
    LOOKUP = "a table or an index into one"
    LEAF = "no operands"


class Care(IntEnum):
    """How much a rewrite may change the rounding of an operand."""

    LOOSE = 0  # A small error in the operand gives a small error in the result.
    RELATIVE = 1  # The operation is singular at zero, so the operand must keep its sign, and stay zero if it is zero.
    EXACT = 2  # The operation jumps or is singular elsewhere, so the operand must keep every bit.


class Zero(Enum):
    """Which operands must be zero for the result to be zero. Sparse matrices use this to skip pairs."""

    UNKNOWN = auto()
    FIRST = auto()
    ANY = auto()
    ALL = auto()


class Trait(Flag):
    """Yes-or-no facts, each with the pass that reads it."""

    NONE = 0
    LINEAR = auto()  # Scaling all operands scales the result alike (scaling).
    SELECTS = auto()  # Each entry of the result is 0 or an operand's entry, up to sign (underflow).
    KEEPS_RELATIVE_ERROR = auto()  # No terms cancel, so small relative errors stay small (simplify).
    ROUNDS = auto()  # The result is inexact for all but a few operands (estimates).
    KEEPS_ROUNDING = auto()  # An operand's rounding error shows in the result (estimates).
    KEEPS_INFINITY = auto()  # An infinite operand gives infinity or NaN, unless it is not selected at all (retries).
    NEVER_UNDERFLOWS = auto()  # Flush-to-zero mode cannot change the result (underflow).
    NEEDS_RANGE = auto()  # It has a faster form when the range of its last operand is known (ranges).
    EXPONENTIAL = auto()  # It is one of the forms of `exp2` that kernels call.
    POLYNOMIAL = auto()  # A CPU computes it by a long chain of dependent instructions (loop fission).
    ERRATIC = auto()  # Its time depends on the operands' values, so one launch does not predict the next.


# Given the result's adjoint, the result and the operands: each operand's adjoint, or None where that is zero.
# An adjoint of width 1 stands for that value in every entry.
Derivative = Callable[..., tuple[Node | None, ...]]


@dataclass(frozen=True)
class Op:
    """One row of the table."""

    kind: Kind
    # A C expression of the operands {0}, {1}, ..., where `name_{T}(` calls the math library and {zero} and {one} are
    # of the operands' type. Or else a function that builds the operation from others, after differentiation.
    # Structural operations have neither: codegen/expressions.py writes their loops.
    code: str | Callable[..., Node] = ""
    derivative: Derivative | None = None
    cost: int = 1  # Roughly, instructions for each entry of the result.
    care: tuple[Care, ...] = ()  # By operand; LOOSE where left out.
    _: KW_ONLY
    integer_code: str | None = None  # For integer operands, if `code` does not serve.
    unguarded_code: str | None = None  # Faster C, which gives infinity for a subnormal operand: see codegen/retries.py.
    bare_code: str | None = None  # The same for a CPU. It gives NaN for an operand that is zero or infinite.
    node_cost: Callable[[Node], int] | None = None  # In place of `cost`, where that does not follow from the width.
    traits: Trait = Trait.NONE
    zero: Zero = Zero.UNKNOWN
    # In place of `zero`, where the operands' signs decide: given each as -1, 0 or 1, whether the result is nonzero.
    nonzero_by_sign: Callable[..., object] | None = None
    # Rules for analysis/ranges.py. Each gives a fact about a float result, from the same fact about the operands.
    sign: Callable[[Sequence[int]], int] | None = None  # 1, -1, or 0 if unknown.
    exponent: Callable[[Sequence[float]], float] | None = None  # An upper bound on |log2 |value||.
    least: Callable[[Sequence[float], int], float] | None = None  # A lower bound on log2 |value|; also given its sign.
    # Bounds on the result over many columns, given the node and bounds on its operands: see interval_rules.py.
    interval: Callable[..., Interval] | None = None


def positive(signs: Sequence[int]) -> int:
    return 1


def same_sign(signs: Sequence[int]) -> int:
    return signs[0] if len(set(signs)) == 1 else 0


def least_operand(bounds: Sequence[float], sign: int) -> float:
    return min(bounds)


def least_of_sum(bounds: Sequence[float], sign: int) -> float:
    """A sum of known sign has terms of one sign. They cannot cancel, so it is at least as large as each."""
    return max(bounds) if sign else -math.inf


def least_of_product(bounds: Sequence[float], sign: int) -> float:
    return bounds[0] + bounds[-1]  # A square has one operand.


def least_of_root(bounds: Sequence[float], sign: int) -> float:
    return bounds[0] / 2

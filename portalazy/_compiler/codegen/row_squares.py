"""Moves a long vector for each row between row-major memory and a CPU's vectors of rows, a square at a time.

A square is `lanes` entries of `lanes` rows. It takes one vector load or store for each row and a transpose, where a
single entry takes a scalar load or store for each row. The helper functions are in helpers/row_squares.mako.
"""

from collections.abc import Callable

from portalazy._compiler.codegen import shuffles
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.tree.arrays import Reader
from portalazy._compiler.codegen.tree.expr import Callee, Operand, added, c
from portalazy._compiler.codegen.tree.printer import printed
from portalazy._compiler.codegen.tree.statements import Code, assign, constants, evaluate, flatten, for_, variables
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.planning.plan import Plan

_LEAST_LANES = 4


def fits(plan: Plan, dtype: DType, width: int) -> bool:
    """Whether vectors of this type and width are moved in squares."""
    return dtype.is_float and plan.lanes >= _LEAST_LANES and width > max(plan.unroll_width, plan.lanes - 1)


def load(code: KernelBuilder, dtype: DType, start: Operand, width: int, targets: Reader) -> Code:
    """Fill `targets` from the array at `start`, which has `width` entries for each row."""

    def body(first: Operand) -> Code:
        call = Callee(f"load_square_{dtype.label}", dtype)(added(start, first), width, "row_@", "rows", "square")
        return evaluate(call), _each_entry(code, assign(targets(added(first, "entry")), "square[entry]"))

    return _in_squares(code, dtype, width, body)


def store(code: KernelBuilder, dtype: DType, start: Operand, stride: int, width: int, values: Reader) -> Code:
    """Store `width` values for each row to the array at `start`, whose rows are `stride` entries apart."""

    def body(first: Operand) -> Code:
        call = Callee(f"store_square_{dtype.label}", dtype)(added(start, first), stride, "row_@", "rows", "square")
        return _each_entry(code, assign("square[entry]", values(added(first, "entry")))), evaluate(call)

    return _in_squares(code, dtype, width, body)


def _each_entry(code: KernelBuilder, statement: Code) -> Code:
    return for_("entry", 0, code.plan.lanes, statement, unroll=code.plan.lanes)


def _in_squares(code: KernelBuilder, dtype: DType, width: int, body: Callable[[Operand], Code]) -> Code:
    """`body` for the first entry of each square. If the last square would be short, it overlaps the one before."""
    lanes, k = code.plan.lanes, code.counter()
    vectors = [f"square[{lane}]" for lane in range(lanes)]
    code.square_transposes[dtype] = printed(flatten(shuffles.transpose(code, dtype, vectors, vectors)), 1)
    first = constants("int", first=c("{0} < {1} ? {0} : {1}", k, width - lanes))
    square = variables(code.type(dtype, True), (f"square[{lanes}]", None))
    return for_(k, 0, width, first, square, body("first"), step=lanes, unroll=1)

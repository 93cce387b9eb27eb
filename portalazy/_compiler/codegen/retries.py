"""Takes the guards for subnormal numbers out of a GPU's column loop, and runs a tile again if one was needed.

The instruction for a logarithm or a reciprocal takes a subnormal operand for zero, and gives infinity. If only sums and
products lie between that and the sums over the columns, those are no longer finite. So a tile of columns first runs
without guards. A work-item that finds such a sum goes back to the start of the tile, and takes it again with them.
"""

from collections.abc import Sequence

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.column_loop import each_column
from portalazy._compiler.codegen.tree.arrays import Array
from portalazy._compiler.codegen.tree.expr import c, joined
from portalazy._compiler.codegen.tree.statements import Code, assign, constants, rarely
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.op_facts import Trait
from portalazy._compiler.ir.op_table import has_trait, op_of
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning.plan import Plan


def retried(program: Program, plan: Plan) -> frozenset[Node]:
    """The nodes to compute without their guards at first."""
    has_only_sums = all(isinstance(fold.monoid, Sum) and fold.keeps != COLUMN for fold in program.folds)
    if not (plan.may_retry and has_only_sums):
        return frozenset()
    hidden = set(program.conditions)  # An infinity in these might not reach a sum.
    for node in reversed(program.nodes):
        passes = has_trait(node, Trait.KEEPS_INFINITY) or (node.op, node.attr) == ("reduce", "add")
        hidden.update(node.args if node in hidden or not (passes or node.op == "div_estimate") else ())
        hidden.update(node.args[1:] if node.op == "div_estimate" else ())
    guarded = (node for node in program.nodes if op_of(node).unguarded_code and node.dtype == DType.FLOAT32)
    return frozenset(node for node in guarded if node not in hidden)


def around_the_loop(code: KernelBuilder, sums: Sequence[Array]) -> tuple[Code, Code]:
    """The code before and after the column loop, which adds to `sums`. The loop's statements test `is_guarded`."""
    saves, restores, tests = [], [], []
    for array in sums:
        for entry in map(array, range(array.length)):
            saved = code.fresh("saved", varying=True)
            saves.append(code.unrolled(constants(array.type, (saved, entry))))
            restores.append(code.unrolled(assign(entry, saved)))
            tests += code.copies(c("({0} - {0} != 0)", entry)) if array.dtype.is_float else []
    again = each_column(constants("int", is_guarded=1), code.scopes[COLUMN].statements)
    return (constants("int", is_guarded=0), saves), rarely(joined(" | ", tests), restores, again)

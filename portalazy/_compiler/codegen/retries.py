"""Takes the guards of roots, quotients and logarithms out of the column loop, and runs a tile again if one was needed.

Without its guard, a GPU's logarithm or reciprocal takes a subnormal operand for zero, and gives infinity. A CPU's
Newton step gives NaN for zero or infinity. If every operation between that and the sums over the columns passes it on,
those are no longer finite. So a tile of columns first runs without guards. A work-item that finds such a sum goes back
to the start of the tile, and takes it again with them. The statements of the loop test `is_guarded`.
"""

from collections.abc import Callable, Sequence

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.column_loop import each_column
from portalazy._compiler.codegen.tree.arrays import Array
from portalazy._compiler.codegen.tree.expr import Operand, c, joined
from portalazy._compiler.codegen.tree.statements import Code, assign, constants, if_, rarely, variables
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.op_facts import Trait
from portalazy._compiler.ir.op_table import has_trait, op_of
from portalazy._compiler.ir.program import Fold, Program
from portalazy._compiler.planning.plan import Plan

# After a retry, a CPU keeps the guards for this many tiles, so that many zeros cost little. It always keeps them in
# a split of fewer tiles, which could not repay a retry.
_GUARDED_TILES = 8


def fast_code(node: Node, plan: Plan) -> str | None:
    """The C of the node without its guard, if it has one. Only a CPU retries in vectors."""
    if plan.lanes > 1:
        return op_of(node).bare_code
    return op_of(node).unguarded_code if node.dtype == DType.FLOAT32 else None


def retried(program: Program, plan: Plan) -> frozenset[Node]:
    """The nodes to compute without their guards at first."""
    has_only_sums = all(isinstance(fold.monoid, Sum) and not fold.keeps & COLUMN for fold in program.folds)
    if not (plan.may_retry and has_only_sums):
        return frozenset()
    hidden = set(program.conditions)  # An infinity or a NaN in these might not reach a sum.
    for node in reversed(program.nodes):
        hidden.update(node.args if node in hidden else _hidden_operands(node, is_nan=plan.lanes > 1))
    return frozenset(node for node in program.nodes if fast_code(node, plan) and node not in hidden)


def _hidden_operands(node: Node, is_nan: bool) -> tuple[Node, ...]:
    """The operands whose infinity, or whose NaN if `is_nan`, may leave the node finite."""
    if has_trait(node, Trait.KEEPS_INFINITY) or (node.op, node.attr) == ("reduce", "add"):
        return ()
    if is_nan and (has_trait(node, Trait.EXPONENTIAL) or op_of(node).bare_code or node.op == "div_estimate"):
        return ()
    return node.args[1:] if node.op == "div_estimate" else node.args


def around_the_loop(code: KernelBuilder, sums: Sequence[Array]) -> tuple[Code, Code]:
    """A GPU's code before and after the column loop, which adds to `sums`."""
    saves, restores, has_failed = _checkpoint(code, sums)
    again = each_column(constants("int", is_guarded=1), code.scopes[COLUMN].statements)
    return (constants("int", is_guarded=0), saves), rarely(joined(" | ", has_failed), restores, again)


def either_way(code: KernelBuilder, folds: Sequence[Fold], sums: Sequence[Array]) -> Callable[[Code], Code]:
    """For a CPU: the function that takes a tile's loops, and runs them without guards, with guards, or both in turn.

    Both ways give the same bits, so no row depends on whether another one needed a guard. The sums of an `rsqrt_factor`
    are twice too large on the first way, which only their subnormal terms can show.
    """
    saves, restores, has_failed = _checkpoint(code, sums)
    has_failed = [code.any(test, True) for test in has_failed]
    doubled = [
        array(k)
        for fold, array in zip(folds, sums, strict=True)
        if any(node.op == "rsqrt_factor" for node in graph.walk(fold.values))
        for k in range(array.length)
    ]
    doubles, halves = (code.unrolled(assign(entry, factor, "*=") for entry in doubled) for factor in ("2.0f", "0.5f"))
    code.declarations.append(variables("int", guarded_tiles=0))
    is_worth_trying = f"!guarded_tiles && end_column - first_column >= {_GUARDED_TILES * code.plan.tile}"

    def around(loops: Code) -> Code:
        retry = rarely(
            joined(" | ", has_failed), restores, assign("guarded_tiles", _GUARDED_TILES), assign("is_done", 0)
        )
        return (
            variables("int", is_done=is_worth_trying),
            if_("is_done", constants("int", is_guarded=0), saves, doubles, loops, halves, retry),
            if_("!is_done", constants("int", is_guarded=1), loops, assign("guarded_tiles", "guarded_tiles > 0", "-=")),
        )

    return around


def _checkpoint(code: KernelBuilder, sums: Sequence[Array]) -> tuple[Code, Code, list[Operand]]:
    """The code that saves the sums, the code that restores them, and for each one the test that it is not finite."""
    saves, restores, tests = [], [], list[Operand]()
    for array in sums:
        for entry in map(array, range(array.length)):
            saved = code.fresh("saved", varying=True)
            saves.append(code.unrolled(constants(array.type, (saved, entry))))
            restores.append(code.unrolled(assign(entry, saved)))
            if array.dtype.is_float:
                tests += code.copies(code.condition(c("{0} - {0} != 0", entry), array.dtype, True))
    return saves, restores, tests

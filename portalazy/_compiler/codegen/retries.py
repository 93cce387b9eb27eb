"""Takes the guards for subnormal numbers out of a GPU's column loop, where an unguarded mistake is sure to show.

The instruction for a logarithm or a reciprocal takes a subnormal operand for zero, and gives infinity. If only sums and
products lie between that and the sums over the columns, those are no longer finite. So a tile of columns first runs
without guards. A work-item that finds such a sum goes back to the start of the tile, and takes it again with them.
"""

from collections.abc import Sequence

from portalazy._compiler.codegen.builder import KernelBuilder, Reader
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.op_facts import Trait
from portalazy._compiler.ir.op_table import has_trait, op_of
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning.planner import Plan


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


def around_the_loop(code: KernelBuilder, sums: Sequence[tuple[Reader, DType, int]]) -> tuple[str, str]:
    """The C before and after the column loop, which adds to `sums`. Its statements choose by `is_guarded`."""
    saves, restores, tests = ["const int is_guarded = 0;"], [], []
    for array, dtype, length in sums:
        for entry in (array(str(k)) for k in range(length)):
            saved = code.fresh("saved", varying=True)
            saves.append(code.unrolled(f"const {code.type(dtype, True)} {saved} = {entry};"))
            restores.append(code.unrolled(f"{entry} = {saved};"))
            tests += code.copies(f"({entry} - {entry} != 0)") * dtype.is_float
    body = "\n".join(("const int is_guarded = 1;", "const i64 j = tile_start + t;", *code.scopes[COLUMN].lines))
    again = f"#pragma unroll 1\n{code.block('for (int t = 0; t < tile_length; t++)', body)}"
    return "\n".join(saves), code.rarely(" | ".join(tests), "\n".join((*restores, again)))

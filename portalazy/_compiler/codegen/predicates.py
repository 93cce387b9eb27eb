"""Which of a work-item's rows keep the current column: those whose pair is in the domain and meets every condition."""

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.domains import DomainWalk
from portalazy._compiler.codegen.tree.expr import Operand, c, joined
from portalazy._compiler.codegen.tree.statements import Jump, constants, if_
from portalazy._compiler.codegen.values import Values, run
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN
from portalazy._compiler.ir.program import Program

# A branch that may be mispredicted must save about this many operations.
_LEAST_SKIPPED_COST = 100


def emit_kept(program: Program, code: KernelBuilder, domain: DomainWalk, values: Values) -> None:
    """Emit the test of which rows keep the current column, and leave it in `code.kept`.

    Each condition is computed under those before it, since they may guard its indices.
    """
    if (exists := domain.pair_exists()) is not None:
        _keep_only(code, exists)
    for condition in program.conditions:
        # Even a condition that always holds is kept, so that only the indices of visited pairs are checked.
        is_ensured = domain.ensures(condition, program, values)
        _keep_only(code, 1 if is_ensured else run(values.operand(condition, 0, varying=True)))
    # A group's barriers need every work-item. Column sums, register tiles and blocks keep a value for every column.
    keeps_every_column = program.column_bytes or code.plan.register_tile or code.plan.column_block
    is_alone = code.plan.group_size == 1 or code.plan.walk == "tree"
    may_skip = is_alone and not keeps_every_column and code.plan.walk != "edges"
    if program.conditions and may_skip and program.pair_cost >= _LEAST_SKIPPED_COST:
        is_needed = code.any(c("({})", joined(" | ", code.copies(code.kept))), True)
        code.emit(code.scopes[COLUMN], if_(c("!{}", is_needed), Jump("continue")))


def _keep_only(code: KernelBuilder, condition: Operand) -> None:
    name, both = code.fresh("kept", True), c("{} & {}", code.kept, condition) if code.kept else condition
    code.emit(code.scopes[COLUMN], constants(code.type(DType.BOOL, True), (name, both)))
    code.kept = name

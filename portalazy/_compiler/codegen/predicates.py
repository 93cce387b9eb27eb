"""Which of a work-item's rows keep the current column: the bits of a walk by tiles, and the Program's conditions."""

from portalazy._compiler.codegen.builder import KernelBuilder, added
from portalazy._compiler.codegen.expressions import Expressions, run
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, UNIFORM
from portalazy._compiler.ir.program import Program

# A branch that may be mispredicted must save about this many operations.
_LEAST_SKIPPED_COST = 100


def narrow(program: Program, code: KernelBuilder, expressions: Expressions) -> None:
    """Leave the answer in `code.kept`. Each condition is computed under those before it, which guard its indices."""
    if code.plan.walk == "block_sparse":
        _keep(code, _tile_bit(code))
    for condition in program.conditions:
        _keep(code, run(expressions.operand(condition, 0, varying=True)))
    # A group's barriers need every work-item, and column sums, panels and blocks keep a value for every column.
    keeps_every_column = program.column_bytes or code.plan.register_tile or code.plan.column_block
    may_skip = code.plan.group_size == 1 and not keeps_every_column and code.plan.walk != "edges"
    if program.conditions and may_skip and program.pair_cost >= _LEAST_SKIPPED_COST:
        is_needed = code.any(f"({' | '.join(code.copies(code.kept))})", True)
        code.emit(f"if (!{is_needed}) continue;", code.scopes[COLUMN])


def _keep(code: KernelBuilder, condition: str) -> None:
    name, both = code.fresh("kept", True), f"{code.kept} & {condition}" if code.kept else condition
    code.emit(f"const {code.type(DType.BOOL, True)} {name} = {both};", code.scopes[COLUMN])
    code.kept = name


def _tile_bit(code: KernelBuilder) -> str:
    """Test each row's bit in the column's `words`, which lie as `Plan.row_bits` says."""
    plan, kind = code.plan, code.type(DType.BOOL, True)
    shift = f"(ITEM_ID * {plan.bits_per_item} % 32)" if plan.group_size > 1 else "0"
    for copy in range(plan.unroll):
        word, first = divmod(copy * plan.lanes, 32)
        bits = ", ".join(f"(int)({hex(1 << (first + lane))}u << {shift})" for lane in range(plan.lanes))
        code.emit(f"const {kind} bits_{copy} = ({kind})({bits});", code.scopes[UNIFORM])
        read = f"({kind})(words[{added('t * word_step', word)}])"
        code.emit(f"const {kind} in_tile_{copy} = ({read} & bits_{copy}) != 0;", code.scopes[COLUMN])
    return "in_tile_@"

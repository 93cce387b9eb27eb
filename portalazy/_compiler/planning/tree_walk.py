"""Plans a kernel that walks a tree of the columns.

Each work-item takes its own path. So work-items share no tile of columns, and meet at no barrier until their rows end.
"""

from dataclasses import dataclass, fields, replace

from portalazy._compiler.analysis.node_bounds import NodeBounds
from portalazy._compiler.ir.graph import COLUMN, NUMBER, ROW, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning import loops
from portalazy._compiler.planning.loops import CallShape
from portalazy._compiler.planning.placement import Placement
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.target import Limits, PlanOverrides

_UNORDERED_COLUMNS = 512  # Those under a node of the `ordered_height`.
_COSTLY_PAIR = 64  # In the units of `Program.pair_cost`.
_LEAST_WIDE_SUMS = 16


@dataclass(frozen=True, kw_only=True)
class TreePlan(Plan):
    """A Plan whose tile of columns is a leaf of the tree."""

    bounds: NodeBounds
    ordered_height: int  # Once a work-item has met its first leaf, it takes lower nodes in any order.


def leaf_size(program: Program, limits: Limits) -> int:
    """The columns that a leaf should have. These sizes were timed on a CPU, and are guesses for a GPU."""
    if _is_wide(program):
        return 64
    is_lone_search = limits.is_gpu and any(fold.monoid.names_columns for fold in program.folds)
    return 16 if is_lone_search or _has_costly_columns(program) else 32


def padded_leaves(columns: int, leaf: int) -> int:
    """The number of leaves, rounded up to a power of two."""
    return 1 << max(0, -(-columns // leaf) - 1).bit_length()


def plan(
    program: Program, bounds: NodeBounds, leaf: int, limits: Limits, overrides: PlanOverrides, shape: CallShape
) -> TreePlan:
    overrides = replace(overrides, tile=leaf)
    unroll = overrides.unroll or _unroll(program, limits, loops.plan(program, limits, overrides, shape))
    plain = loops.plan(program, limits, replace(overrides, unroll=unroll), shape)
    inputs = bounds.beside(program).inputs
    placements = {each: _placement(each, plain.placements.get(each)) for each in inputs}
    plain = replace(plain, outer_tile=0, placements=placements)
    # A vector of rows visits a dozen neighbouring leaves in any case, and their order hardly changes which.
    ordered_height = 0 if plain.lanes == 1 else max(0, (_UNORDERED_COLUMNS // leaf).bit_length() - 1)
    copied = {field.name: getattr(plain, field.name) for field in fields(plain)}
    return TreePlan(**copied, bounds=bounds, ordered_height=ordered_height)


def _unroll(program: Program, limits: Limits, over_all_pairs: Plan) -> int:
    """The vectors of rows that a work-item takes.

    It visits every leaf that any of its rows needs, so it takes fewer than it would over all pairs.
    """
    if limits.is_gpu or _has_costly_columns(program):
        return 1
    # A sum with no cut-off reaches far, so a taller tile adds little to the leaves that it visits.
    reaches_far = not program.conditions and all(isinstance(fold.monoid, Sum) for fold in program.folds)
    return over_all_pairs.unroll if reaches_far or over_all_pairs.register_tile else min(2, over_all_pairs.unroll)


def _has_costly_columns(program: Program) -> bool:
    """Whether a column takes so long, beside the test of a node, that few should be visited in vain."""
    return program.pair_cost >= _COSTLY_PAIR and not _is_wide(program)


def _is_wide(program: Program) -> bool:
    """Whether most of the work goes into a row's many sums. Each of those is closed again after every leaf."""
    folds = [fold for fold in program.folds if fold.keeps == ROW and not fold.monoid.names_columns]
    sums = sum(fold.channels * fold.state[-1].slots for fold in folds)
    return sums >= _LEAST_WIDE_SUMS and program.pair_cost <= _COSTLY_PAIR + 8 * sums


def _placement(leaf: Node, planned: Placement | None) -> Placement:
    if leaf.axes == COLUMN and not (planned and planned.memory == "constant"):
        return Placement("global", "each work-item reads the leaves that it visits")
    is_private = leaf.axes == ROW or leaf.attr.storage == NUMBER
    return planned or Placement("private" if is_private else "global", "read by the bounds on the tree's nodes")

"""Plans a kernel that walks a tree of the columns.

Each work-item takes its own path. So work-items share no tile of columns, and meet at no barrier until their rows end.
"""

from dataclasses import dataclass, fields, replace

from portalazy._compiler.analysis.node_bounds import NodeBounds
from portalazy._compiler.ir.graph import COLUMN, NUMBER, ROW, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning import loops
from portalazy._compiler.planning.loops import CallShape
from portalazy._compiler.planning.placement import Placement
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.target import Limits, PlanOverrides


@dataclass(frozen=True, kw_only=True)
class TreePlan(Plan):
    """A Plan whose tile of columns is a leaf of the tree."""

    bounds: NodeBounds


def leaf_size(program: Program, limits: Limits) -> int:
    """The columns that a leaf should have."""
    return 32


def padded_leaves(columns: int, leaf: int) -> int:
    """The number of leaves, rounded up to a power of two."""
    return 1 << max(0, -(-columns // leaf) - 1).bit_length()


def plan(
    program: Program, bounds: NodeBounds, leaf: int, limits: Limits, overrides: PlanOverrides, shape: CallShape
) -> TreePlan:
    unroll = overrides.unroll or _unroll(program, limits)
    plain = loops.plan(program, limits, replace(overrides, tile=leaf, unroll=unroll), shape)
    inputs = bounds.beside(program).inputs
    changes = {"outer_tile": 0, "placements": {leaf: _placement(leaf, plain.placements.get(leaf)) for leaf in inputs}}
    return TreePlan(**{field.name: getattr(plain, field.name) for field in fields(plain)} | changes, bounds=bounds)


def _unroll(program: Program, limits: Limits) -> int:
    """A work-item visits every leaf that any of its rows needs, so it takes fewer rows than over all pairs."""
    return 1


def _placement(leaf: Node, planned: Placement | None) -> Placement:
    if leaf.axes == COLUMN and not (planned and planned.memory == "constant"):
        return Placement("global", "each work-item reads the leaves that it visits")
    is_private = leaf.axes == ROW or leaf.attr.storage == NUMBER
    return planned or Placement("private" if is_private else "global", "read by the bounds on the tree's nodes")

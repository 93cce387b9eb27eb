"""The entry to planning. `plan` is a pure function of its arguments, so equal calls get equal kernels."""

from collections.abc import Callable
from dataclasses import replace

from portalazy._compiler.analysis.node_bounds import NodeBounds
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning import gpu_tiles, heuristics, loops, tensor_layers, tree_walk
from portalazy._compiler.planning.loops import CallShape
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.target import Limits, PlanOverrides, Policy, Target

_LEAST_HEIGHT = 8
_FEW_ROWS = 32
_LEAST_FITTED_COLUMNS = 2**18  # A smaller call would not repay the compilation of a kernel for its number of rows.


def plan(program: Program, target: Target, policy: Policy, shape: CallShape) -> Plan:
    """A plan with a GPU's tiles if they are asked for and of use, and otherwise one of plain loops.

    Local memory has room either for long sums or for a network's products, so it goes to those with more work.
    """
    tiled, network = gpu_tiles.plan(program, target, policy, shape), tensor_layers.plan(program, target, policy, shape)
    if network and not (tiled and (tiled.has_pinned or tiled.multiply_adds >= network.multiply_adds)):
        return network
    return tiled or loops.plan(program, target.limits, _possible(target), shape)


def plan_for_tree(program: Program, bounds: NodeBounds, leaf: int, target: Target, shape: CallShape) -> Plan:
    return tree_walk.plan(program, bounds, leaf, target.limits, _possible(target), shape)


def dense_height(limits: Limits, batch: int, rows: int, columns: int) -> int:
    """The most rows that a group should take in a call over all pairs, or 0 for any number."""
    if batch * columns < _LEAST_FITTED_COLUMNS:
        return 0
    if rows > _FEW_ROWS and limits.is_gpu:
        return cheapest_height(limits, lambda height: -(-rows // height))
    if rows > _FEW_ROWS:  # All the rows, if the usual tiles would leave an eighth of their vectors empty.
        preferred = heuristics.of(limits)
        needed, padded = (rows + -rows % size for size in (preferred.lockstep_rows, preferred.tallest_tile))
        return needed if 8 * needed <= 7 * padded else 0
    return _LEAST_HEIGHT if rows <= _LEAST_HEIGHT else max(_LEAST_HEIGHT, heuristics.of(limits).lockstep_rows)


def cheapest_height(limits: Limits, visits: Callable[[int], float]) -> int:
    """As `dense_height`, given the number of columns that all tiles of rows would visit at each height.

    Low tiles fit a sparse pattern closely, and tall ones share each column's loads among more rows.
    """
    preferred, lanes = heuristics.of(limits), max(1, limits.simd_bytes // 4)
    tallest = max(_LEAST_HEIGHT, preferred.tallest_tile)

    def cost(height: int) -> float:
        return visits(height) * (max(height, lanes) + height / 16 + preferred.column_overhead)

    best = min((tallest >> halvings for halvings in range((tallest // _LEAST_HEIGHT).bit_length())), key=cost)
    return 0 if best == tallest else best


def can_keep_columns(limits: Limits, overrides: PlanOverrides) -> bool:
    """Whether a kernel can sum over the rows for each column. That takes groups of a single work-item."""
    return not limits.is_gpu and min(overrides.group_size or 1, limits.max_group_size) == 1


def _possible(target: Target) -> PlanOverrides:
    """The target's overrides, with one lane if its dialect has no vectors."""
    return target.overrides if target.dialect.has_vectors else replace(target.overrides, lanes=1)

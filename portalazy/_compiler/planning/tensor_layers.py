"""Plans in which a network's layers, and the sums that give its weights' gradients, run on tensor cores.

The kernel is one of plain loops, with one row in each work-item. For a product, the 32 work-items of a warp pass their
pairs' vectors through local memory, and multiply them by the weights as one matrix.
"""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from portalazy._compiler.analysis import layers, matmul
from portalazy._compiler.analysis.layers import LinearMap
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import UNIFORM, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning import loops
from portalazy._compiler.planning.gpu_tiles import PADDING
from portalazy._compiler.planning.loops import CallShape, SetAside
from portalazy._compiler.planning.placement import Placement
from portalazy._compiler.planning.plan import PANEL, Plan
from portalazy._compiler.planning.target import Policy, Target

WARP = 32
LINE = PANEL + PADDING  # The words of local memory through which a work-item passes one vector.
_GROUP_SIZES = (128, 64, 32)
_LEAST_SHRUNK_GROUP = 64  # With less, local memory would limit the number of warps on a multiprocessor.
_SPARE_BYTES = 4096  # Local memory that is left for a tile of columns, biases, and sums over the rows.
# A smaller product takes fewer instructions in plain loops than it does to pass its vectors.
_LEAST_SIDE, _LEAST_ENTRIES = 16, 512
_FRAGMENT_REGISTERS = 32  # For a product's fragments, beyond those that a plain loop's register tile takes.


class Panels(NamedTuple):
    """An axis of a matrix, cut into equal panels of whole blocks of eight. The last may end in zeros."""

    width: int
    number: int
    blocks: int  # In one panel.

    @classmethod
    def of(cls, width: int) -> "Panels":
        number = -(-width // PANEL)
        return cls(width, number, -(-width // (8 * number)))

    @property
    def size(self) -> int:
        return 8 * self.blocks

    @property
    def padded_width(self) -> int:
        return self.number * self.size


class WeightCopy(NamedTuple):
    """A matrix of weights in local memory, where a layer and its transpose can both read it without bank conflicts."""

    matrix: Node
    lines: Panels
    entries: Panels  # Of one line, as the user stores it.

    @classmethod
    def of(cls, product: LinearMap) -> "WeightCopy":
        sides = Panels.of(product.outputs), Panels.of(product.vector.width)
        return cls(product.matrix, *(reversed(sides) if product.is_transposed else sides))

    @property
    def pitch(self) -> int:
        return self.entries.padded_width + PADDING

    @property
    def words(self) -> int:
        return self.lines.padded_width * self.pitch


@dataclass(frozen=True, kw_only=True)
class TensorLayersPlan(Plan):
    """A Plan that also says which products of a network run on tensor cores."""

    products: frozenset[Node]  # Layers, and outer products that are summed over all pairs.
    weight_copies: tuple[WeightCopy, ...]  # Any other matrix is read where it is placed.
    tf32: bool

    @property
    def multiply_adds(self) -> int:
        return sum(node.width * node.attr.inner for node in self.products)

    @property
    def summary(self) -> str:
        outer = sum(map(matmul.is_outer_product, self.products))
        counts = f"{len(self.products) - outer} of a layer, {outer} for a weight gradient"
        return f"products on tensor cores{' in TF32' * self.tf32}: {counts}"


def plan(program: Program, target: Target, policy: Policy, shape: CallShape) -> TensorLayersPlan | None:
    """Return a plan with a network on tensor cores, or None if that is not asked for, or no product suits them."""
    limits, overrides = target.limits, target.overrides
    if not limits.tensor_cores or (overrides.matmul_mode or policy.matmul_mode) != "tensor":
        return None
    outer_sums = [fold.values[0] for fold in program.folds if matmul.is_outer_sum(fold)]
    maps = _linear_maps(program)
    products = {*maps, *(node for node in outer_sums if _is_large(*(arg.width for arg in node.args)))}
    tallest = min(overrides.group_size or shape.height or _GROUP_SIZES[0], limits.max_group_size)
    sizes = [size for size in _GROUP_SIZES if size <= tallest]
    if not (products and sizes) or any(node.dtype != DType.FLOAT32 for node in outer_sums):
        return None

    wanted = [WeightCopy.of(each) for each in maps.values() if _may_be_copied(each.matrix)]
    # An input that the user has placed comes before the copies.
    wanted = [] if any(leaf.attr.placement == "local" for leaf in program.inputs) else list(dict.fromkeys(wanted))

    def shared_out(group_size: int) -> tuple[int, list[WeightCopy]]:
        """The bytes of local memory that a group of this size takes, and the copies that fit in them."""
        taken, copies = 4 * LINE * group_size * (2 if outer_sums else 1), []
        for copy in wanted:
            if taken + 4 * copy.words + _SPARE_BYTES <= limits.local_bytes:
                copies.append(copy)
                taken += 4 * copy.words
        return taken, copies

    sizes = [size for size in sizes if size >= min(sizes[0], _LEAST_SHRUNK_GROUP)]
    group_size = max(sizes, key=lambda size: sum(copy.words for copy in shared_out(size)[1]))
    taken, copies = shared_out(group_size)
    if taken + _SPARE_BYTES > limits.local_bytes:
        return None
    copied = Placement("global", "the group keeps a padded copy in local memory, for tensor cores")
    set_aside = SetAside(taken, {copy.matrix: copied for copy in copies if copy.matrix.op == "input"})
    group = replace(overrides, lanes=1, unroll=1, group_size=group_size, groups_per_block=1, register_tile=0)
    base = loops.plan(program, limits, group, shape, set_aside)
    if base.refusal:
        return None
    base = replace(base, registers=base.registers and base.registers - _FRAGMENT_REGISTERS)
    return TensorLayersPlan(
        **{field.name: getattr(base, field.name) for field in fields(Plan)},
        products=frozenset(products),
        weight_copies=tuple(copies),
        tf32=policy.tf32,
    )


def _linear_maps(program: Program) -> dict[Node, LinearMap]:
    """The layers that are large enough for tensor cores, and whose last bits may change."""
    found = {node: each for node in program.nodes if (each := layers.linear_map(node)) and node.dtype == DType.FLOAT32}
    exact = layers.needing_plain_bits(program) if found else set()
    return {node: each for node, each in found.items() if node not in exact and _is_large(node.width, node.attr.inner)}


def _is_large(first: int, second: int) -> bool:
    return min(first, second) >= _LEAST_SIDE and first * second >= _LEAST_ENTRIES


def _may_be_copied(matrix: Node) -> bool:
    return matrix.axes == UNIFORM and not (matrix.op == "input" and matrix.attr.placement)

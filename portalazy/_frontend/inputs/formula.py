"""The immutable value inside a lazy tensor, and how operations combine such values.

A formula is a node of the graph, the values that its inputs read, and the sizes that those agree on. An input names its
value by a position, its slot, so one graph serves any arrays.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from portalazy._compiler.functions import complex_dispatch
from portalazy._compiler.ir import graph, size_limits
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import NODES, Node
from portalazy._compiler.ir.promotion import defaulting_to_float64
from portalazy._compiler.ir.renumbering import renumbered
from portalazy._runtime.call import Memory, Number


class Frame(NamedTuple):
    """The sizes, the memory and the mask of a formula. None means that no input has fixed that size or memory yet."""

    batch: tuple[int, ...] = ()
    rows: int | None = None
    columns: int | None = None
    memory: Memory | None = None
    mask: tuple[Any, ...] = ()  # The Patterns and Conditions, of inputs/patterns.py, that a pair must all satisfy.

    @property
    def sizes(self) -> tuple[int, int]:
        """(M, N), with 1 for an axis that nothing depends on."""
        return 1 if self.rows is None else self.rows, 1 if self.columns is None else self.columns


class Formula(NamedTuple):
    handle: int  # The node's position in NODES.
    values: tuple[Any, ...]  # Arrays of shape (..., points, width), Numbers, and the sources of pair values.
    frame: Frame

    @property
    def node(self) -> Node:
        return NODES[self.handle]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.frame.batch, *self.frame.sizes, self.node.width)


NO_FRAME = Frame()
new_tuple = tuple.__new__  # A named tuple's own constructor is a Python function, which shows in a small call.
_NUMBER_HANDLES: dict[type, int] = {
    kind: graph.number_input(0, dtype).handle
    for kind, dtype in ((bool, DType.BOOL), (int, DType.INT64), (float, DType.FLOAT32))
}
# The types that stand for a number while an array library traces a graph. Their values may be read only at the launch.
STAND_INS: set[type] = set()
_BUILT: dict[Hashable, int] = {}


def accept_stand_in(stand_in: type, kind: type) -> None:
    """Treat instances of `stand_in`, such as torch's SymInt, as Python numbers of the type `kind`."""
    STAND_INS.add(stand_in)
    _NUMBER_HANDLES[stand_in] = _NUMBER_HANDLES[kind]


def of_number(value: float) -> Formula:
    """The formula of a Python number. It is passed to kernels at run time, so a new value compiles nothing."""
    if type(value) is int and not -(2**63) <= value < 2**63:
        value = float(value)
    return new_tuple(Formula, (_NUMBER_HANDLES[type(value)], (Number(value),), NO_FRAME))


def apply(build: Callable[..., Node], operands: Sequence[Formula], *settings: Hashable) -> Formula:
    """The formula of `build(*nodes, *settings)`, for the nodes of the operands.

    `build` runs only the first time that it meets these nodes. After that, an operation is one dictionary lookup.
    """
    layouts, values, frame = share_slots(operands)
    memory = frame.memory
    key = build, layouts, settings, memory is not None and memory.defaults_to_float64()
    return new_tuple(Formula, (_BUILT.get(key) or _build(key, len(values)), values, frame))


def apply_to_one(build: Callable[..., Node], operand: Formula, settings: tuple[Hashable, ...]) -> Formula:
    """`apply` for a single operand, which has no slots to share."""
    handle, values, frame = operand
    memory = frame.memory
    key = build, ((handle, None),), settings, memory is not None and memory.defaults_to_float64()
    return new_tuple(Formula, (_BUILT.get(key) or _build(key, len(values)), values, frame))


def _build(key: tuple[Callable[..., Node], Sequence["Layout"], tuple[Hashable, ...], bool], slots: int) -> int:
    """Build the node of an operation, and remember its handle."""
    build, layouts, settings, is_wide = key
    size_limits.check_inputs(slots)
    nodes = nodes_of(layouts)
    node = complex_dispatch.dispatch(build, nodes, settings)
    handle = _BUILT[key] = (defaulting_to_float64(node, nodes) if is_wide else node).handle
    return handle


# A node's handle, and the new number of each of its slots. None means that the slots keep their numbers.
Layout = tuple[int, tuple[int, ...] | None]


def share_slots(operands: Sequence[Formula]) -> tuple[tuple[Layout, ...], tuple[Any, ...], Frame]:
    """Number the slots of several formulas jointly, so that a value which they share has one slot.

    It returns each operand's Layout, the values of the joint slots, and the joint frame.
    """
    base = operands[0]
    if len(operands) == 1:
        return ((base.handle, None),), base.values, base.frame
    if len(operands) == 2:  # Most operations join one new variable or number to a formula.
        (handle, values, frame), (other, own, other_frame) = operands
        if len(own) == 1 and values and NODES[other].depth <= NODES[handle].depth and id(own[0]) not in map(id, values):
            frame = frame if other_frame is NO_FRAME else joined(frame, other_frame)
            return ((handle, None), (other, (len(values),))), values + own, frame
    # Moving an operand's slots rebuilds its graph, so the deepest stays: a long chain then takes linear time.
    frame, depth = base.frame, NODES[base.handle].depth
    for operand in operands[1:]:
        frame = joined(frame, operand.frame)
        if NODES[operand.handle].depth > depth:
            base, depth = operand, NODES[operand.handle].depth
    values = base.values
    layouts: list[Layout] = []
    for handle, own, _ in operands:
        if own is base.values:
            layouts.append((handle, None))
        elif len(own) == 1 and id(own[0]) not in map(id, values):  # A new variable, as most operands are.
            layouts.append((handle, (len(values),) if values else None))
            values += own
        else:
            positions = {id(value): slot for slot, value in enumerate(values)}
            slots = []
            for value in own:
                slots.append(positions.setdefault(id(value), len(values)))
                values += (value,) * (slots[-1] == len(values))
            layouts.append((handle, None if slots == list(range(len(slots))) else tuple(slots)))
    return tuple(layouts), values, frame


def nodes_of(layouts: Sequence[Layout]) -> list[Node]:
    """The nodes of the operands of `share_slots`, rebuilt to read the joint slots."""
    return [NODES[handle] if slots is None else renumbered(NODES[handle], slots) for handle, slots in layouts]


def transposed(formula: Formula) -> Formula:
    """The formula with i and j exchanged, in its graph, its sizes and its mask."""
    batch, rows, columns, memory, mask = formula.frame
    frame = Frame(batch, columns, rows, memory, tuple([term._transposed() for term in mask]))
    return apply(_transposed_node, [formula])._replace(frame=frame)


@complex_dispatch.takes_complex
def _transposed_node(node: Node) -> Node:
    return graph.transposed([node])[0]


def joined(left: Frame, right: Frame) -> Frame:
    """The frame of an operation on two formulas. Their sizes and devices must agree, and their masks intersect."""
    if right is NO_FRAME or left == right:
        return left
    if left is NO_FRAME:
        return right
    batch, rows, columns, memory, mask = left
    other_batch, other_rows, other_columns, other_memory, other_mask = right
    if memory is not other_memory and memory and other_memory:
        raise ValueError(
            f"A formula's arrays must be on one device, but some are on {memory} and some on {other_memory}. "
            "Move them with .to(device)."
        )
    if other_rows is not None and rows is not None and rows != other_rows:
        raise _disagreement(rows, other_rows, "rows (i)")
    if other_columns is not None and columns is not None and columns != other_columns:
        raise _disagreement(columns, other_columns, "columns (j)")
    parts = (
        batch if not other_batch or batch == other_batch else broadcast(batch, other_batch),
        rows if other_rows is None else other_rows,
        columns if other_columns is None else other_columns,
        memory or other_memory,
        tuple(dict.fromkeys(mask + other_mask)) if other_mask else mask,
    )
    return new_tuple(Frame, parts)


def _disagreement(left: int, right: int, axis: str) -> ValueError:
    return ValueError(
        f"Cannot combine {left} {axis} with {right}. Two sets of points go on different axes: "
        "x[:, None, :] or Vi(x) for rows, and y[None, :, :] or Vj(y) for columns."
    )


def broadcast(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    """Broadcast two batch shapes. NumPy's function would make torch.compile specialise on each size."""
    extra = len(right) - len(left)
    pairs = list(zip((1,) * extra + left, (1,) * -extra + right, strict=True))
    if any(one != 1 and other != 1 and one != other for one, other in pairs):
        raise ValueError(
            f"The batch shapes {left} and {right} do not broadcast: counted from the right, sizes must be equal or 1."
        )
    return tuple([other if one == 1 else one for one, other in pairs])

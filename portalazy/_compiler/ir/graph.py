"""The expression graph: interned, immutable nodes, walked without recursion."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from portalazy._compiler.ir.dtypes import STORAGE, DType
from portalazy._compiler.ir.size_limits import check_depth, check_width

# The axes that a value varies over, as bits: none, the rows (i), the columns (j), or both.
UNIFORM, ROW, COLUMN, PAIR = 0, 1, 2, 3

# Promotion ranks. As in torch, mixed floats take the precision of those with the highest rank: an array outranks
# a 0-d array, which outranks a value made of Python numbers and integers alone.
SCALAR_RANK, ZERO_DIM_RANK, ARRAY_RANK = 0, 1, 2

NUMBER = "number"  # The storage of a Python number, which is passed by value.


class Leaf(NamedTuple):
    """Where an input comes from. Graphs name slots and never arrays, so no cache holds a user's memory."""

    slot: int  # The position of its value among a call's arguments.
    storage: str  # The array's element type, or NUMBER.
    placement: str | None = None  # The kind of device memory that the user asked for.
    is_table: bool = False  # It has any number of entries of the node's width, and only gathers read it.
    # For a value that is stored for each pair:
    is_sparse: bool = False
    is_flipped: bool = False  # Its first axis is j.


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    """An operation that gives a vector of `width` values for each pair. Equal nodes are the same object."""

    op: str
    args: tuple["Node", ...]
    attr: Any  # The operation's settings, such as an input's `Leaf` or the start of an `extract`.
    dtype: DType
    width: int
    axes: int
    promotion_rank: int
    depth: int  # The length of the longest path down to a leaf.
    handle: int  # Its key in `NODES`.

    def __repr__(self) -> str:
        return f"<{self.op} #{self.handle}: {self.dtype.label}[{self.width}]>"


_INTERNED: dict[Hashable, Node] = {}
_HANDLES = itertools.count()
NODES: dict[int, Node] = {}  # By handle. The front end holds handles, since torch.compile can trace an int.


def make(
    op: str,
    args: tuple[Node, ...],
    dtype: DType,
    width: int,
    attr: Hashable = None,
    *,
    axes: int = UNIFORM,
    promotion_rank: int = SCALAR_RANK,
) -> Node:
    """The unique node with these fields. `axes` and `promotion_rank` are raised to cover those of the arguments."""
    for arg in args:
        axes |= arg.axes
        promotion_rank = max(promotion_rank, arg.promotion_rank)
    if not dtype.is_float:
        promotion_rank = SCALAR_RANK
    elif promotion_rank == ZERO_DIM_RANK and axes != UNIFORM:
        promotion_rank = ARRAY_RANK
    key = (op, args, attr, dtype, width, axes, promotion_rank)
    found = _INTERNED.get(key)
    if found is None:
        depth = 1 + max((arg.depth for arg in args), default=0)
        check_depth(depth)
        # A parameter may be longer than any vector, to be a flat table or to be sliced.
        if (op, axes) != ("input", UNIFORM):
            check_width(width if op == "extract" else max([width, *(arg.width for arg in args)]))
        node = Node(*key, depth, next(_HANDLES))
        NODES[node.handle] = node
        found = _INTERNED.setdefault(key, node)  # Atomic, so racing threads agree without a lock.
    return found


def array_input(
    slot: int, storage: str, width: int, axes: int, promotion_rank: int = ARRAY_RANK, placement: str | None = None
) -> Node:
    """An input that reads `width` values for each row or column, or once for all pairs."""
    return make(
        "input",
        (),
        STORAGE[storage][1],
        width,
        Leaf(slot, storage, placement),
        axes=axes,
        promotion_rank=promotion_rank,
    )


def table_input(slot: int, storage: str, width: int) -> Node:
    """An input that only gathers read, `width` values at a time."""
    return make("input", (), STORAGE[storage][1], width, Leaf(slot, storage, is_table=True), promotion_rank=ARRAY_RANK)


def pair_input(storage: str, width: int, is_sparse: bool) -> Node:
    """An input with a value for each pair: see functions/pair_values.py."""
    leaf = Leaf(0, storage, is_sparse=is_sparse)
    return make("input", (), STORAGE[storage][1], width, leaf, axes=PAIR, promotion_rank=ARRAY_RANK)


def number_input(slot: int, dtype: DType) -> Node:
    """An input for a Python number. Its value is an argument of the kernel, so a new one compiles nothing."""
    return make("input", (), dtype, 1, Leaf(slot, NUMBER))


def constant(value: float, dtype: DType) -> Node:
    # Kept as text, because 0.0 == -0.0 and nan != nan would both defeat interning.
    return make("constant", (), dtype, 1, repr(float(value) if dtype.is_float else int(value)))


def with_args(node: Node, args: tuple[Node, ...]) -> Node:
    """The same operation on other arguments, which must have the same types and widths."""
    return (
        node
        if args == node.args
        else make(node.op, args, node.dtype, node.width, node.attr, promotion_rank=node.promotion_rank)
    )


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node under the roots, once, arguments first. Nodes that `enter` refuses are left out."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen and (enter is None or enter(node)):
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


def inputs(roots: Iterable[Node]) -> list[Node]:
    """The input nodes under the roots."""
    return [node for node in walk(roots) if node.op == "input"]


# Given a node and its rewritten arguments, the node that takes its place. `with_args` is the rule that changes nothing.
Rule = Callable[[Node, tuple[Node, ...]], Node]


def rewrite(
    roots: Iterable[Node],
    rule: Rule,
    enter: Callable[[Node], bool] | None = None,
    done: dict[Node, Node] | None = None,
) -> tuple[Node, ...]:
    """The roots, rebuilt from the leaves up by applying `rule` once to each node.

    A node that `enter` refuses stays as it is. A node that is a key of `done` becomes its value there. Nothing under
    either is visited through it. `done` also receives every node that is rewritten.
    """
    roots = tuple(roots)
    new = {} if done is None else done
    for node in walk(roots, lambda node: node not in new and (enter is None or enter(node))):
        new[node] = rule(node, tuple(new.get(arg, arg) for arg in node.args))
    return tuple(new.get(root, root) for root in roots)


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    """The same formulas with some nodes replaced by others, of the same types and widths."""
    return rewrite(roots, with_args, done=dict(replacements))


def replace_inputs(roots: Iterable[Node], replace: Callable[[Node], Node]) -> tuple[Node, ...]:
    """The same formulas over other inputs, of the same types and widths."""
    return rewrite(roots, lambda node, args: replace(node) if node.op == "input" else with_args(node, args))


def moved_input(leaf: Node, slot: int, axes: int) -> Node:
    """The same input, read from another slot or along another axis."""
    return make(
        "input",
        (),
        leaf.dtype,
        leaf.width,
        leaf.attr._replace(slot=slot),
        axes=axes,
        promotion_rank=leaf.promotion_rank,
    )


def transposed(roots: Iterable[Node]) -> tuple[Node, ...]:
    """The same formulas with rows and columns exchanged."""

    def transposed_input(leaf: Node) -> Node:
        if leaf.axes != PAIR:
            return moved_input(leaf, leaf.attr.slot, {UNIFORM: UNIFORM, ROW: COLUMN, COLUMN: ROW}[leaf.axes])
        flipped = leaf.attr._replace(is_flipped=not leaf.attr.is_flipped)
        return make("input", (), leaf.dtype, leaf.width, flipped, axes=PAIR, promotion_rank=leaf.promotion_rank)

    return replace_inputs(roots, transposed_input)

"""Bitwise operations, which give the bits that NumPy and torch give in the operands' own integer type.

Kernels hold every integer in int64, so the type is worked out here: it is an array's own, it passes through whatever
only moves or selects values, and arithmetic makes it int64. A bitwise node has the name of its type as its attribute.

A uint64 is held as the int64 with the same bits. From 2**63 on that is another number, so such a result has a check,
which makes the call raise. A further bitwise operation needs only the bits, and drops the check.
"""

from functools import cache

import numpy as np

from portalazy._compiler.functions import composites
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import NUMBER, Node, constant, make
from portalazy._compiler.ir.ops import add, apply, both, either, le, lt, ne, sub, where
from portalazy._compiler.ir.promotion import Operand, cast

# A failed check reports a bad index and the size of its axis. This value, in place of the size, means a large uint64.
LARGE_UINT64 = -2
WEAK = "weak"  # The type of a Python number, which takes that of the other operand.

_BITWISE = ("bitand", "bitor", "bitxor", "shift_left", "shift_right")
# These keep their operands' type. A "move" copies values from the operands in its slice, and never compares them.
_MOVES = dict.fromkeys(("extract", "expand", "permute", "concat", "exact"), slice(None))
_MOVES |= {"where": slice(1, None), "gather": slice(1)}
_COMPARES = ("minimum", "maximum", "clamp")


def _is_checked(node: Node) -> bool:
    check = node.args[1] if node.op == "add" else node
    return node.op == "add" and check.op == "check" and check.args[3] is constant(LARGE_UINT64, DType.INT64)


def unchecked(node: Node) -> Node:
    """The bits of a checked uint64 result, or else the node itself."""
    return node.args[0] if _is_checked(node) else node


def is_result(node: Node) -> bool:
    """Whether the node is the result of a bitwise operation on integers."""
    return unchecked(node).op in _BITWISE and unchecked(node).attr is not None


def _common_type(*names: str) -> str:
    """As NumPy promotes, except that uint64 also takes in the signed types, as in C."""
    strong = set(names) - {WEAK, "bool"}
    return "uint64" if "uint64" in strong else np.result_type(*strong or {"int64"}).name


def _keeps_type(node: Node) -> bool:
    return node.op in _MOVES or node.op in _COMPARES or (node.op == "reduce" and node.attr != "add")


def integer_type(root: Node, uint64_slots: frozenset[int] = frozenset()) -> str:
    """The name of the type of a node of integers or conditions. Inputs of uint64 are stored as int64 in the graph."""
    found: dict[Node, str] = {}

    def type_of(node: Node) -> str:
        node = unchecked(node)
        if node.dtype == DType.BOOL:
            return "bool"
        if node.op == "constant" or (node.op == "input" and node.attr.storage == NUMBER):
            return WEAK
        if node.op == "input":
            return "uint64" if node.attr.slot in uint64_slots else node.attr.storage
        return node.attr if node.op in ("cast", *_BITWISE) and node.attr else found.get(node, "int64")

    for node in graph.walk([root], lambda node: node.dtype == DType.INT64 and _keeps_type(node)):
        found[node] = _common_type(*map(type_of, node.args[_MOVES.get(node.op, slice(None))]))
    return type_of(root)


def _moved(root: Node) -> list[Node]:
    """The root, and the nodes whose values reach it through nothing but slicing, joining, `where` and lookups."""
    reached = {root: None}
    for node in reversed(graph.walk([root], lambda node: node.op in _MOVES)):
        if node in reached:
            reached.update(dict.fromkeys(node.args[_MOVES[node.op]]))
    return list(reached)


@cache
def slots_of_bits(root: Node) -> frozenset[int]:
    """The slots whose values the node only slices or selects. No arithmetic or comparison reads them as numbers."""
    moved = _moved(root)
    examined = [arg for node in moved for arg in node.args if arg not in node.args[_MOVES.get(node.op, slice(0))]]
    slots = {node.attr.slot for node in moved if node.op == "input"}
    return frozenset(slots - {leaf.attr.slot for leaf in graph.inputs(examined)})


def _marked(x: Node, name: str) -> Node:
    return make("cast", (x,), DType.INT64, x.width, name)


def integer_dot(a: Node, b: Node) -> Node:
    """`a | b` for vectors of integers or conditions: the dot product, with a mark by which `operand` knows it."""
    return _marked(composites.dot(a, b), "int64")


def _is_integer_dot(node: Node) -> bool:
    return (node.op, node.attr) == ("cast", "int64") and (node.args[0].op, node.args[0].attr) == ("reduce", "add")


def as_int64(x: Node, uint64_slots: frozenset[int]) -> Node:
    """`x.long()` for integers: the same values, which bitwise operations then treat as 64 signed bits."""
    return x if integer_type(x, uint64_slots) in ("int64", WEAK) else _marked(x, "int64")


def operand(x: Node, uint64_slots: frozenset[int], name: str | None) -> Node:
    """`x` marked with its type, or with `name`, as the operations below take it. A condition needs no mark."""
    if x.dtype.is_float:
        raise TypeError(
            f"Expected a condition or integers, but got {x.dtype.label}. Make a condition with a comparison, such as "
            "`x != 0`, and put each comparison in brackets: (a < x) & (x < b)."
        )
    if x.dtype == DType.BOOL:
        return x
    if any(map(_is_integer_dot, _moved(x))):
        raise TypeError(
            "This bitwise operation is applied to `a | b`, which between two vectors is their dot product. For OR, "
            "write a.bitwise_or(b). For the bits of the dot product, write (a * b).sum(-1)."
        )
    name = name or integer_type(x, uint64_slots)
    if name == "uint64":
        moved = set(_moved(x))
        (x,) = graph.rewrite([x], _only_moved, moved.__contains__)
    return _marked(x, name)


def _only_moved(node: Node, args: tuple[Node, ...]) -> Node:
    """A rewrite rule that drops the uint64 check from each value that is only sliced or selected."""
    if node.op not in _MOVES:
        return unchecked(node)
    passed = range(len(args))[_MOVES[node.op]]
    return graph.with_args(node, tuple(args[k] if k in passed else node.args[k] for k in range(len(args))))


def _unmarked(x: Node) -> tuple[Node, str]:
    return (cast(x, DType.INT64), "bool") if x.dtype == DType.BOOL else (x.args[0], x.attr)


def _typed(operation: str, name: str, *operands: Operand) -> Node:
    """A bitwise operation whose result has the type `name`."""
    plain = apply(operation, *operands)
    bits = make(operation, plain.args, plain.dtype, plain.width, name)
    if name != "uint64":
        return bits
    zero, valid = constant(0, DType.INT64), le(0, bits)
    valid = valid if valid.width == 1 else composites.extreme(valid, "minimum")
    return add(bits, make("check", (zero, valid, zero, constant(LARGE_UINT64, DType.INT64)), DType.INT64, 1))


def _wrapped(x: Node, name: str) -> Node:
    """The number of a type narrower than 64 bits that has the low bits of `x`."""
    limits = np.iinfo(name)
    if limits.min == 0:
        return _typed("bitand", name, x, limits.max)
    return _typed("shift_right", name, apply("shift_left", x, 64 - limits.bits), 64 - limits.bits)


def _is_narrow(name: str) -> bool:
    return np.iinfo(name).bits < 64


def _bit_by_bit(operation: str, a: Node, b: Node) -> Node:
    operands = _unmarked(a), _unmarked(b)
    name = _common_type(*(own for _, own in operands))
    return _typed(
        operation, name, *(_wrapped(x, name) if own == WEAK and _is_narrow(name) else x for x, own in operands)
    )


def bitwise_and(a: Node, b: Node) -> Node:
    return both(a, b) if a.dtype == b.dtype == DType.BOOL else _bit_by_bit("bitand", a, b)


def bitwise_or(a: Node, b: Node) -> Node:
    return either(a, b) if a.dtype == b.dtype == DType.BOOL else _bit_by_bit("bitor", a, b)


def bitwise_xor(a: Node, b: Node) -> Node:
    return ne(a, b) if a.dtype == b.dtype == DType.BOOL else _bit_by_bit("bitxor", a, b)


def bitwise_not(x: Node) -> Node:
    return apply("not", x) if x.dtype == DType.BOOL else _bit_by_bit("bitxor", x, _marked(constant(-1, x.dtype), WEAK))


def _shift_operands(a: Node, b: Node) -> tuple[Node, Node, Node, str]:
    """The value, a count that C can shift by, whether the user's count shifts every bit out, and the result's type."""
    (x, own), (count, other) = _unmarked(a), _unmarked(b)
    name = _common_type(own, "int64" if other == "uint64" and own.startswith("int") else other)
    is_out = either(lt(count, 0), lt(63, count))
    return _wrapped(x, name) if own == WEAK and _is_narrow(name) else x, where(is_out, 63, count), is_out, name


def shift_left(a: Node, b: Node) -> Node:
    x, count, is_out, name = _shift_operands(a, b)
    kept = where(is_out, 0, -1)  # A mask, and not a choice, since it is mostly the same for all pairs.
    shifted = apply("shift_left", x, count)
    return _wrapped(apply("bitand", shifted, kept), name) if _is_narrow(name) else _typed("bitand", name, shifted, kept)


def shift_right(a: Node, b: Node) -> Node:
    x, count, is_out, name = _shift_operands(a, b)
    if name != "uint64":
        return _typed("shift_right", name, x, count)
    sign_copies = apply("shift_left", -2, sub(63, count))
    return _typed("bitand", name, apply("shift_right", x, count), where(is_out, 0, apply("bitxor", sign_copies, -1)))


def bitwise_count(a: Node) -> Node:
    """The number of ones in the absolute value, as NumPy counts them."""
    x, name = _unmarked(a)
    return apply("popcount", x if name.startswith(("uint", "bool")) else apply("abs", x))

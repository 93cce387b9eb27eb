"""Evaluates formulas at a sample of a call's pairs with NumPy, so that a first look at a call compiles nothing.

The values are only good for estimates: they need not round as a kernel's do.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.analysis.bounds import is_lookup, without_checks
from portalazy._compiler.functions.random_numbers import random_bits_in_numpy
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, NUMBER, ROW, UNIFORM, Node
from portalazy._compiler.ir.op_table import op_of
from portalazy._runtime.call import Call
from portalazy._runtime.skipping.samples import Indices, fetch
from portalazy._runtime.skipping.special_estimates import ESTIMATES

Values = NDArray[Any]  # The vector axis, the rows and the columns. An axis along which nothing varies may have size 1.


def _same(x: Values) -> Values:
    return x


_IN_NUMPY = "add square abs sign minimum maximum floor rint remainder sqrt hypot exp expm1 log log1p sin cos tanh where"
_ELEMENTWISE: dict[str, Callable[..., Values]] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **dict.fromkeys(("exact", "rounded", "estimate", "frozen", "to_float16", "to_bfloat16"), _same),
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "pow": np.power},
    **{"asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
    "fmod": np.fmod,
    "random_bits": random_bits_in_numpy,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: np.where(x == 0, 0, 1 / np.sqrt(x)),
    "reciprocal_or_zero": lambda x: np.where(x == 0, 0, 1 / x),
    **ESTIMATES,
    "gate": lambda condition, x: x,
}


def _full(x: Values, node: Node) -> Values:
    return x if len(x) == node.width else np.broadcast_to(x, (node.width, *x.shape[1:]))


def _concat(node: Node, *parts: Values) -> Values:
    pairs = np.broadcast_shapes(*(part.shape[1:] for part in parts))
    return np.concatenate([np.broadcast_to(x, (arg.width, *pairs)) for x, arg in zip(parts, node.args, strict=True)])


def _permute(node: Node, x: Values) -> Values:
    return _full(x, node)[list(map(node.attr.source, range(node.width)))]


def _contract(node: Node, left: Values, right: Values) -> Values:
    rows, inner, columns, left_flipped, right_flipped = node.attr
    left = _full(left, node.args[0]).reshape(*((inner, rows) if left_flipped else (rows, inner)), *left.shape[1:])
    right = _full(right, node.args[1])
    right = right.reshape(*((columns, inner) if right_flipped else (inner, columns)), *right.shape[1:])
    product = np.einsum(f"{'ki' if left_flipped else 'ik'}...,{'jk' if right_flipped else 'kj'}...->ij...", left, right)
    return product.reshape(node.width, *product.shape[2:])  # type: ignore[no-any-return]


_STRUCTURAL: dict[str, Callable[..., Values]] = {
    "constant": lambda node: np.full((1, 1, 1), float(node.attr), node.dtype.label),
    "iota": lambda node: np.arange(node.width)[:, None, None],
    "cast": lambda node, x: x.astype(node.dtype.label),
    "expand": lambda node, x: x,
    "extract": lambda node, x: _full(x, node.args[0])[node.attr : node.attr + node.width],
    "reduce": lambda node, x: getattr(np, node.attr).reduce(_full(x, node.args[0]), keepdims=True),
    "permute": _permute,
    "concat": _concat,
    "contract": _contract,
}


def _spelled_out(node: Node, args: tuple[Node, ...]) -> Node:
    code = op_of(node).code
    return code(*args) if callable(code) and node.op not in _ELEMENTWISE else graph.with_args(node, args)


@cache
def steps_of(*roots: Node) -> tuple[list[Node], tuple[Node, ...]] | None:
    """The nodes to evaluate in turn, and those that stand for the roots. None if one has no NumPy form."""
    plain = graph.rewrite(without_checks(roots), _spelled_out)
    nodes = graph.walk(plain)
    is_known = all(node.op in (*_ELEMENTWISE, *_STRUCTURAL, "input") or is_lookup(node) for node in nodes)
    return (nodes, plain) if is_known else None


class Sample:
    """Some rows, each of a batch entry of its own, against some columns. Call it where NumPy's warnings are off."""

    def __init__(self, call: Call, values: Sequence[Any], rows: Indices, columns: Indices) -> None:
        self._memory, self._values = call.memory, values
        self._points = {ROW: rows[:, None], COLUMN: columns[None], UNIFORM: np.zeros((1, 1), np.int64)}
        self._entries: Sequence[Indices] = ()
        if call.batch:
            self._entries = np.unravel_index(np.arange(len(rows)) * math.prod(call.batch) // len(rows), call.batch)
        self._known: dict[Node, Values] = {}

    def __call__(self, *roots: Node) -> list[Values] | None:
        """The formulas' values, or None if NumPy cannot compute them."""
        steps, known = steps_of(*roots), self._known
        if steps is None:
            return None
        for node in steps[0]:
            if node in known:
                continue
            operands = [known[arg] for arg in node.args]
            if function := _ELEMENTWISE.get(node.op):
                known[node] = function(*operands)
            elif node.op == "gather":
                known[node] = self._read(node.args[0], self._place(node, operands[1:]))
            else:
                known[node] = self._input(node) if node.op == "input" else _STRUCTURAL[node.op](node, *operands)
        return [known[root] for root in steps[1]]

    def _input(self, leaf: Node) -> Values:
        if leaf.attr.storage == NUMBER:
            return np.full((1, 1, 1), self._values[leaf.attr.slot].value, leaf.dtype.label)
        return self._read(leaf, self._points[leaf.axes])

    def _place(self, gather: Node, operands: Sequence[Values]) -> Indices:
        """The number of the entry that each pair reads, from an index for each axis and then the axes' sizes."""
        count, place = len(operands) // 2, np.zeros((1, 1), np.int64)
        for index, size in zip(operands[:count], operands[count:], strict=True):
            place = place * size[0] + index[0]
        return place.clip(0, self._values[gather.args[0].attr.slot].shape[-2] - 1)

    def _read(self, leaf: Node, points: Indices) -> Values:
        value, storage = self._values[leaf.attr.slot], leaf.attr.storage
        own = zip(reversed(value.shape[:-2]), reversed(self._entries), strict=False)
        entries = reversed([entry[:, None] if size > 1 else 0 for size, entry in own])
        found = fetch(self._memory, value, (*entries, points))
        if storage == "bfloat16":  # These are the leading bits of a float32.
            found = (found.astype(np.int32) << 16).view(np.float32)
        return np.ascontiguousarray(found.transpose(2, 0, 1), leaf.dtype.label)

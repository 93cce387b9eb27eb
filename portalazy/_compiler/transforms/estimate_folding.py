"""Saves instructions around the Newton steps of AVX-512's estimates, by folding their constants into their neighbours.

| Written | Becomes | Saves |
|---|---|---|
| `sqrt(c * x) * f` or `sqrt(c * x) + y` | `twice_sqrt(x)` in one product or multiply-add | a halving, and `c` |
| the same with `rsqrt` | the same with `twice_rsqrt` | the same |
| `rsqrt(x)` as a factor of a sum's term | `rsqrt_factor`: see codegen/retries.py | a halving, but once for a tile |
| `reciprocal(y / 4) / 4` | `reciprocal(y)`. Only a GPU needs the quarters | two products |
| `y / sqrt(x)` | `y * rsqrt(x)`, with infinity at 0 | a division |
| an estimate of `sum(d ** 2) + c` | the same, with the sum starting from `c` | an addition |

Nothing under a `rounded` node changes, since other kernels must compute that with the same bits.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from portalazy._compiler.analysis.ranges import FORMATS, Ranges
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import PAIR, UNIFORM, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import apply, eq, mul, where
from portalazy._compiler.ir.program import Program
from portalazy._compiler.ir.vector_ops import extract
from portalazy._compiler.transforms.estimates import undo_quarter

_ROOTS, _INVERSE_ROOTS = ("sqrt_estimate", "sqrt_flushed"), ("rsqrt_estimate", "rsqrt_flushed")
_ESTIMATES = (*_ROOTS, *_INVERSE_ROOTS, "reciprocal_estimate", "reciprocal_flushed")
_LONGEST_CHAIN = 4  # In a longer sum of squares, one addition no longer shows.


class _Scaled(NamedTuple):
    """An estimate as `core * factor`. The factor is the same for all pairs, and is within 2 ** ±exponent."""

    core: Node
    factor: Node
    exponent: float


def folded(original: Program, ranges: Ranges) -> Program:
    """The simplified Program, with every rewrite of the table that applies."""
    if not any(node.op in _ESTIMATES for node in original.nodes):
        return original
    program = _with_inverse_roots(_without_quarters(original), ranges)
    return _with_offsets_first(_with_factors_of_sums(_with_factors_absorbed(program, ranges)), ranges)


def _users(program: Program) -> dict[Node, list[Node | None]]:
    """Each node's users, once for each use. None stands for a use that no rewrite may touch."""
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node in program.nodes:
        for arg in node.args:
            users[arg].append(node)
    for node in (*program.roots, *graph.walk([node for node in program.nodes if node.op == "rounded"])):
        users[node].append(None)
    return users


def _without_quarters(program: Program) -> Program:
    """This comes first and by itself, since `undo_quarter` needs each quarter just as it was built."""
    users = _users(program)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op != "reciprocal_flushed" or None in users[node]:
            return graph.with_args(node, args)
        return mul(apply(node.op, undo_quarter(args[0])), 4)

    return program.rewritten(rule)


def _with_inverse_roots(program: Program, ranges: Ranges) -> Program:
    """The inverse root of any number is normal, so a product with it is in range wherever the quotient is."""
    users = _users(program)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        root = node.args[-1] if node.op in ("div_estimate", "reciprocal_estimate", "reciprocal_flushed") else node
        if root is node or root.op not in _ROOTS or len(users[root]) > 1 or ranges.sign(root.args[0]) <= 0:
            return graph.with_args(node, args)
        (x,) = args[-1].args
        inverse = apply("rsqrt_estimate", x)  # It is 0 at 0.
        inverse = inverse if ranges.least(root.args[0]) > -math.inf else where(eq(x, 0), math.inf, inverse)
        return mul(inverse, args[0]) if node.op == "div_estimate" else inverse

    return program.rewritten(rule)


def _with_factors_absorbed(program: Program, ranges: Ranges) -> Program:
    users, scaled = _users(program), dict[Node, _Scaled]()

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        position = next((k for k, arg in enumerate(node.args) if arg in scaled), None)
        if position is not None:
            return _absorbing(node, args, position, scaled[node.args[position]])
        new = graph.with_args(node, args)
        found = _as_scaled(new, ranges)
        if found and all(_can_absorb(user, node, found.exponent, ranges) for user in users[node]):
            scaled[node] = found
        return new

    return program.rewritten(rule)


def _as_scaled(node: Node, ranges: Ranges) -> _Scaled | None:
    """The estimate as a cheaper one times a factor, if it has such a form."""
    if node.op == "mul" and node.args[0].op == "reciprocal_flushed" and node.args[1] is graph.constant(4, node.dtype):
        return _Scaled(node.args[0], node.args[1], 2)
    if node.op not in _ROOTS + _INVERSE_ROOTS:
        return None
    (x,), root, half = node.args, "sqrt" if node.op in _ROOTS else "rsqrt", graph.constant(0.5, node.dtype)
    if x.op == "mul" and x.args[0].width == x.width:
        core, scale = x.args
        if ranges.sign(scale) > 0 and ranges.exponent(scale) <= FORMATS[node.dtype].largest:
            factor = apply("div" if root == "rsqrt" else "mul", half, apply("sqrt", scale))
            return _Scaled(apply(f"twice_{root}", core), factor, 1 + ranges.exponent(scale) / 2)
    return _Scaled(apply(f"twice_{root}", x), half, 1)


def _can_absorb(user: Node | None, estimate: Node, exponent: float, ranges: Ranges) -> bool:
    """Whether the user can apply a factor of this size to the estimate, at no cost and within range."""
    if user is None or sum(arg.op in _ESTIMATES for arg in user.args) > 1:
        return False
    if user.op == "add":
        return True
    is_factor = user.op in ("mul", "fma") and user.args[0] is estimate
    return is_factor and ranges.exponent(user.args[1]) + exponent <= FORMATS[user.dtype].largest


def _absorbing(user: Node, args: tuple[Node, ...], position: int, estimate: _Scaled) -> Node:
    """The user, with the estimate's core and factor in the place of the operand at `position`."""
    core, factor, _ = estimate
    if user.op == "add":
        return apply("fma", core, factor, args[1 - position])
    if factor.op == args[1].op == "constant":
        factor = graph.constant(float(factor.attr) * float(args[1].attr), user.dtype)
    else:
        factor = mul(factor, args[1])
    if user.op == "mul" and factor is graph.constant(1, user.dtype):
        return core
    return apply(user.op, core, factor, *args[2:])


def _with_factors_of_sums(program: Program) -> Program:
    """Mark one inverse root in each sum whose term is a product of that and other values, and its only user."""
    users, chosen = _users(program), set[Node]()
    for fold in program.folds:
        factors = list(fold.values) if isinstance(fold.monoid, Sum) else []
        while factors:
            node = factors.pop()
            if len(users[node]) == 1 and node.op == "mul":
                factors += node.args
            elif len(users[node]) == 1 and node.op in _INVERSE_ROOTS:
                chosen.add(node)
                break
    return program.rewritten(
        lambda node, args: apply("rsqrt_factor", *args) if node in chosen else graph.with_args(node, args)
    )


def _with_offsets_first(program: Program, ranges: Ranges) -> Program:
    users = _users(program)
    estimates = (*_ESTIMATES, "twice_sqrt", "twice_rsqrt", "rsqrt_factor")

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        is_operand = node.op == "add" and node.width == 1 and all(user and user.op in estimates for user in users[node])
        # Terms of one sign cannot cancel, so their order hardly matters.
        for position in (0, 1) if is_operand and ranges.sign(node) > 0 else ():
            squares, total = args[position], args[1 - position]
            if len(users[node.args[position]]) == 1 and total.axes == UNIFORM and _is_short_sum_of_squares(squares):
                (vector,) = squares.args[0].args
                for entry in (extract(vector, k, 1) for k in range(vector.width)):
                    total = apply("fma", entry, entry, total)
                return total
        return graph.with_args(node, args)

    return program.rewritten(rule)


def _is_short_sum_of_squares(node: Node) -> bool:
    is_sum = (node.op, node.attr, node.axes) == ("reduce", "add", PAIR)
    return is_sum and node.args[0].op == "square" and node.args[0].width <= _LONGEST_CHAIN

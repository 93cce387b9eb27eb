"""Chooses the quickest form of a root, a quotient or a logarithm that is right over the whole range of its operands.

Each is off by an ulp or two, so the rewrites ask only where `Care` allows that. See templates/math_*estimates.mako.
"""

from portalazy._compiler.analysis import underflow
from portalazy._compiler.analysis.ranges import FORMATS, Ranges
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import UNIFORM, Node
from portalazy._compiler.ir.op_facts import Trait
from portalazy._compiler.ir.op_table import has_trait
from portalazy._compiler.ir.ops import apply, eq, mul, where
from portalazy._compiler.ir.program import Program


def estimated(node: Node, ranges: Ranges) -> Node:
    """The node computed by hardware estimates, or the node itself if it has no such form."""
    if node.op == "div":
        return _quotient(node.args[0], node.args[1], ranges)
    if node.op not in ("sqrt", "rsqrt", "log", "reciprocal_or_zero"):
        return node
    (x,) = node.args
    if node.op == "reciprocal_or_zero":
        if x.op == "sqrt_estimate":
            return _inverse_root(x.args[0], ranges)
        return where(eq(x, 0), 0, apply("reciprocal_estimate", x))
    if node.op == "rsqrt":
        return _inverse_root(x, ranges)
    if node.op == "sqrt":
        return apply("sqrt_estimate", x)
    if not _has_rounding_error(x):
        return apply("log_estimate", x)
    return apply("log_flushed" if _is_normal(x, ranges) else "log_of_rounded", x)


def without_guards(original: Program, ranges: Ranges) -> Program:
    """The Program with the bare instruction for each square root whose subnormal operands cannot matter."""
    bare = set(underflow.roots_needing_no_guard(original, ranges))
    if not bare:
        return original
    return original.rewritten(
        lambda node, args: apply("sqrt_flushed", *args) if node in bare else graph.with_args(node, args)
    )


def _is_normal(x: Node, ranges: Ranges, margin: int = 0) -> bool:
    """Whether `x` is sure to be at least `2 ** margin` times the smallest normal number."""
    return ranges.least(x) >= margin - FORMATS[x.dtype].largest


def _inverse_root(x: Node, ranges: Ranges) -> Node:
    return apply("rsqrt_flushed" if _is_normal(x, ranges) else "rsqrt_estimate", x)


def _has_rounding_error(x: Node) -> bool:
    """Whether `x` has been rounded.

    Its logarithm near 1 then has an absolute error anyway, and a GPU's instruction only adds one of the same size.
    """
    parts = graph.walk(
        [x], lambda node: node.axes == x.axes and node.dtype.is_float and has_trait(node, Trait.KEEPS_ROUNDING)
    )
    return any(
        has_trait(each, Trait.ROUNDS) and each.axes == x.axes and each.attr not in ("minimum", "maximum")
        for each in (x, *(arg for part in parts for arg in part.args))
    )


def _quotient(x: Node, y: Node, ranges: Ranges) -> Node:
    """`x / y` as x times the reciprocal of y, if that stays in range whenever the quotient does. Else a division."""
    is_moderate = ranges.exponent(x) <= FORMATS[x.dtype].largest - 2
    if _is_normal(y, ranges, margin=2):
        # A quarter of any number has a normal reciprocal, and both quarters usually cost nothing.
        inverse = apply("reciprocal_flushed", _quarter(y, ranges))
        if x is graph.constant(1, x.dtype):
            return mul(inverse, 0.25)
        return mul(inverse, mul(x, 0.25)) if is_moderate else mul(x, mul(inverse, 0.25))
    if is_moderate and ranges.least(x) >= 0:
        inverse = apply("reciprocal_estimate", y)
        return inverse if x is graph.constant(1, x.dtype) else mul(inverse, x)
    return apply("div_estimate", x, y)


def _quarter(y: Node, ranges: Ranges) -> Node:
    """`y / 4`, folded into the sum that computes `y` where that costs nothing for each pair."""
    if y.op == "add":
        term, offset = sorted(y.args, key=lambda arg: arg.axes == UNIFORM)
        if offset.axes == UNIFORM:
            return apply("fma", term, 0.25, mul(offset, 0.25))
    if y.op == "fma" and y.args[2].axes == UNIFORM and ranges.exponent(y.args[1]) <= FORMATS[y.dtype].largest - 2:
        return apply("fma", y.args[0], mul(y.args[1], 0.25), mul(y.args[2], 0.25))
    return mul(y, 0.25)


def undo_quarter(quarter: Node) -> Node:
    """The `y` of `_quarter(y)`."""
    if quarter.op == "mul":
        return quarter.args[0]
    term, factor, offset = quarter.args
    if factor.op == "constant":
        return apply("add", term, offset.args[0])
    return apply("fma", term, factor.args[0], offset.args[0])

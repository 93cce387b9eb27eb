"""Rewrites that hold for any formula: merged scale factors, fused products, estimates, exponentials without a clamp.

A rewrite changes rounding, so it applies only where that cannot show (see `Care`). It never makes a value overflow or
underflow that would not have as the user wrote it (see `Ranges`).

What lies under a `rounded` node is rewritten by itself, whatever else is in the Program: a gradient kernel subtracts
the forward kernel's maximum from a value that it computes again, and the two must agree to the bit.
"""

import math

from portalazy._compiler.analysis.ranges import FORMATS, Ranges
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import PAIR, UNIFORM, Node
from portalazy._compiler.ir.op_facts import Care, Trait
from portalazy._compiler.ir.op_table import has_trait, op_of
from portalazy._compiler.ir.ops import apply, div, lt, mul, neg, where
from portalazy._compiler.ir.program import Program
from portalazy._compiler.transforms import bit_packing
from portalazy._compiler.transforms.estimates import estimated, without_guards

_ROOM_FOR_FACTORS = 34  # A binary exponent that covers one moderate Python number and a few constants.
LEAST_LONG_WIDTH = 16  # From this width on, work on a scalar costs little beside work on each entry.

_Rewritten = dict[Node, tuple[Care, Node]]  # For each node, the care that it was rewritten with, and the result.


def simplified(original: Program, ranges: Ranges) -> Program:
    """The Program in operations that have C, with every rewrite applied that `ranges` shows to be safe."""
    original = bit_packing.packed(original)
    spelled = _spelled_out(original.roots)
    settled: _Rewritten = {}
    for written in original.nodes:
        if written.op == "rounded":
            (node,) = _spelled_out([written])
            alone = _Rewriter(ranges.of_part(written)).rewrite([node.args[0]], {})
            settled = alone | settled | {node: (Care.EXACT, graph.with_args(node, (alone[node.args[0]][1],)))}
    done = _Rewriter(ranges).rewrite(spelled, settled)
    return without_guards(original.with_roots(done[root][1] for root in spelled), ranges)


def needed_care(roots: list[Node]) -> dict[Node, Care]:
    """For each node of these formulas, the most care that any of its users needs, whatever the inputs are."""
    spellings: dict[Node, Node] = {}
    spelled, ranges = _spelled_out(roots, spellings), Ranges({})
    needed = dict.fromkeys(spelled, Care.LOOSE)
    for node in reversed(graph.walk(spelled)):
        for arg, care in zip(node.args, _operand_cares(node, needed[node], ranges), strict=True):
            needed[arg] = max(care, needed.get(arg, care))
    return {node: needed[spellings[node]] for node in graph.walk(roots)}


def _operand_cares(node: Node, care: Care, ranges: Ranges) -> list[Care]:
    """The care that each operand needs, if the node itself needs `care`."""
    jumps = node.op == "cast" and not node.dtype.is_float
    if jumps or (care == Care.RELATIVE and not _keeps_relative_error(node, ranges)):
        care = Care.EXACT
    own = op_of(node).care
    return [max(care, own[k]) if k < len(own) else care for k in range(len(node.args))]


def _keeps_relative_error(node: Node, ranges: Ranges) -> bool:
    """Whether small relative errors stay small. Not where terms may cancel: `1 - x * (1 / x)` can be negative."""
    return has_trait(node, Trait.KEEPS_RELATIVE_ERROR) or ranges.sign(node) != 0


def _spelled_out(roots: list[Node], spellings: dict[Node, Node] | None = None) -> list[Node]:
    """The same formulas, with each operation that has no C of its own built from ones that do.

    `spellings` receives the new form of every node.
    """
    done = {} if spellings is None else spellings

    def spell(node: Node, args: tuple[Node, ...]) -> Node:
        done.update(zip(args, args, strict=True))  # So that the walk of a spelling stops at its operands.
        spelling = op_of(node).code
        if isinstance(spelling, str):
            return graph.with_args(node, args)
        return graph.rewrite([spelling(*args)], spell, done=done)[0]

    return [graph.rewrite([root], spell, done=done)[0] for root in roots]


class _Rewriter:
    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges

    def rewrite(self, roots: list[Node], settled: _Rewritten) -> _Rewritten:
        """Rewrite each node once, with the most care that any of its users needs.

        A node in `settled` is taken from there, if it was rewritten with enough care.
        """
        done: _Rewritten = {}
        needed, operand_cares = dict.fromkeys(roots, Care.LOOSE), {}
        for node in reversed(graph.walk(roots)):
            if node not in needed:
                continue
            if node in settled and settled[node][0] >= needed[node]:
                done[node] = settled[node]
                continue
            operand_cares[node] = _operand_cares(node, needed[node], self._ranges)
            for arg, care in zip(node.args, operand_cares[node], strict=True):
                needed[arg] = max(care, needed.get(arg, care))
        for node, cares in reversed(operand_cares.items()):
            done[node] = (
                needed[node],
                self._improve(graph.with_args(node, tuple(done[arg][1] for arg in node.args)), cares),
            )
        return done

    def _improve(self, node: Node, cares: list[Care]) -> Node:
        """A faster form of one node, whose operands have been rewritten with these cares."""
        if node.op == "exact":
            return node.args[0]
        if node.op == "gate":
            return node.args[1]
        if node.op in ("exp2", "scaled_exp2") and self._ranges.sign(node.args[0]) < 0:
            return apply(f"{node.op}_nonpositive", *node.args)
        if Care.EXACT in cares or not node.dtype.is_float or node.axes == UNIFORM:
            return node
        if node.op == "neg":
            return self._product(node.args[0], graph.constant(-1, node.dtype))
        if node.op == "mul" and UNIFORM in (arg.axes for arg in node.args):
            return self._product(*sorted(node.args, key=lambda arg: arg.axes == UNIFORM))
        if node.op == "div" and (node.args[1].axes == UNIFORM or is_long_over_scalar(node)):
            return self._quotient(*node.args)
        if node.op in ("add", "sub"):
            return _fuse_product(node)
        return estimated(node, self._ranges) if node.axes == PAIR else node

    def _product(self, x: Node, factor: Node) -> Node:
        """`-x * a * b` becomes `x * (-1 * a * b)`, whose factor is computed once, if that is sure to be in range."""
        core, earlier = _factors(x)
        if earlier is not None:
            exponents = [self._ranges.exponent(each) for each in (earlier, factor)]
            if 0 in exponents or sum(exponents) <= FORMATS[x.dtype].largest:  # A sign always merges.
                return mul(core, mul(earlier, factor))
        return mul(x, factor)

    def _quotient(self, x: Node, divisor: Node) -> Node:
        """`x / divisor` as a product with the reciprocal. If that might be out of range, both are scaled first."""
        if self._ranges.exponent(divisor) < math.inf:
            return self._product(x, div(1, divisor))
        digits, largest = FORMATS[x.dtype]
        edge, step, size = largest - _ROOM_FOR_FACTORS, 2.0 ** (digits + _ROOM_FOR_FACTORS), apply("abs", divisor)
        up, down, one = (graph.constant(value, x.dtype) for value in (step, 1 / step, 1))
        scale = where(lt(size, 2.0**-edge), up, where(lt(2.0**edge, size), down, one))
        inverse = div(1, mul(divisor, scale))
        self._ranges.promise(inverse, edge)
        # The scale and the inverse both enlarge x or both shrink it, so the first product is in range if the result is.
        core, earlier = _factors(x)
        if earlier is not None and self._ranges.exponent(earlier) <= _ROOM_FOR_FACTORS:
            return mul(mul(core, scale), mul(earlier, inverse))
        return mul(mul(x, scale), inverse)


def is_long_over_scalar(quotient: Node) -> bool:
    """Whether a pair's long vector is divided by one number. As products, that can go in a register tile."""
    return quotient.axes == PAIR and quotient.width >= LEAST_LONG_WIDTH and quotient.args[1].width == 1


def _factors(x: Node) -> tuple[Node, Node | None]:
    """Split a rewritten product into the part that varies and the factor that is the same for all pairs, if any."""
    return (x.args[0], x.args[1]) if x.op == "mul" and x.args[1].axes == UNIFORM else (x, None)


def _fuse_product(node: Node) -> Node:
    """`a * b + c` in one instruction, unless the product is hoisted or broadcast."""
    left, right = node.args
    fusible = [arg.op in ("mul", "square") and (arg.axes, arg.width) == (node.axes, node.width) for arg in node.args]
    # a * b - b * a stays exactly zero.
    if not any(fusible) or (all(fusible) and node.op == "sub"):
        return node
    if fusible[1]:
        a, b = right.args[0], right.args[-1]
        return apply("fma", a, neg(b) if node.op == "sub" else b, left)
    return apply("fma", left.args[0], left.args[-1], neg(right) if node.op == "sub" else right)

"""Multiplies a formula out, as a polynomial in the weights of its row and of its column.

The coefficients are functions of the two points alone: see analysis/kernel_points.py. Vectors are taken apart into
their entries here, and `vector_of` joins them again.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

from portalazy._compiler.analysis.kernel_points import MARKERS
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.ops import add, apply, div, mul, neg, where
from portalazy._compiler.ir.promotion import cast
from portalazy._compiler.ir.vector_ops import concat, expand, extract

_MOST_TERMS = 100_000  # In all steps together.

Entry = tuple[Node, int]  # A vector, and a position in it.
Monomial = tuple[Entry, ...]  # A product of one point's weights. The empty product is 1.
Polynomial = dict[tuple[Monomial, Monomial], Node]  # For a monomial of the row and one of the column, a coefficient.


class TooManyTerms(Exception):
    pass


class Expansion:
    """Expands formulas that share their weights, with all arithmetic in `dtype`."""

    def __init__(self, in_kernel: frozenset[Node], dtype: DType) -> None:
        self._dtype, self._one = dtype, graph.constant(1, dtype)
        self._in_kernel = set(in_kernel)
        self._known: dict[Node, list[Polynomial]] = {}
        self._ranks: dict[Node, int] = {}  # They order a monomial's factors alike in every process.
        self._terms = 0

    def of(self, root: Node) -> list[Polynomial]:
        """A polynomial for each entry of the formula."""
        for node in graph.walk([root], lambda node: node.axes == PAIR and node not in self._known):
            if all(map(self._is_in_kernel, node.args)):
                self._in_kernel.add(node)
            else:
                self._known[node] = self._expanded(node)
        return self._entries(root, root.width)

    def only_where(self, condition: Node, entries: list[Polynomial]) -> list[Polynomial]:
        """The polynomials, made 0 for the pairs that fail a condition of the points, or of one point."""
        self.of(condition)
        if not self._is_in_kernel(condition):
            return list(map(self._product, self._entries(condition, len(entries)), entries))
        tests = (extract(condition, k % condition.width, 1) for k in range(len(entries)))
        return [
            {key: where(test, term, 0) for key, term in each.items()} for test, each in zip(tests, entries, strict=True)
        ]

    def _is_in_kernel(self, node: Node) -> bool:
        return node.axes == UNIFORM or (node.args[0] if node.op == "expand" else node) in self._in_kernel

    def _entries(self, node: Node, width: int) -> list[Polynomial]:
        """The polynomials of a node that has been expanded or needs no expanding, broadcast to `width`."""
        if node.op == "expand":
            return self._entries(node.args[0], width)
        if node not in self._known:
            self._count(node.width)
            number, found = cast(node, self._dtype), list[Polynomial]()
            self._ranks.setdefault(number, len(self._ranks))
            for k in range(node.width):
                if node.op == "constant" and float(node.attr) == 0:
                    found.append({})
                elif self._is_in_kernel(node):
                    found.append({((), ()): extract(number, k, 1)})
                else:
                    found.append({(((number, k),), ()) if node.axes == ROW else ((), ((number, k),)): self._one})
            self._known[node] = found
        return self._known[node] * (width // node.width)

    def _expanded(self, node: Node) -> list[Polynomial]:
        op, args, width = node.op, node.args, node.width

        def own(arg: Node) -> list[Polynomial]:
            return self._entries(arg, arg.width)

        def entrywise(function: Callable[..., Polynomial], *operands: Node) -> list[Polynomial]:
            return list(map(function, *(self._entries(operand, width) for operand in operands)))

        if op in MARKERS or op in ("cast", "expand", "gate"):
            return self._entries(args[-1], width)
        if op == "add":
            return entrywise(self._sum, *args)
        if op == "neg":
            return entrywise(_negated, *args)
        if op == "sub":
            return entrywise(lambda a, b: self._sum(a, _negated(b)), *args)
        if op in ("mul", "square"):
            return entrywise(self._product, args[0], args[-1])
        if op == "div" and self._is_in_kernel(args[1]):
            divisors = (extract(cast(args[1], self._dtype), k % args[1].width, 1) for k in range(width))
            numerators = zip(self._entries(args[0], width), divisors, strict=True)
            return [{key: div(term, divisor) for key, term in each.items()} for each, divisor in numerators]
        if op == "div":
            return entrywise(self._product, args[0], div(1, args[1]))
        if op == "where":
            tests = args[0], apply("not", args[0])
            branches = (self.only_where(tests[k], self._entries(args[1 + k], width)) for k in range(2))
            return list(map(self._sum, *branches))
        if op == "reduce":
            return [self._sum(*own(args[0]))]
        if op == "extract":
            return own(args[0])[node.attr : node.attr + width]
        if op == "concat":
            return [entry for arg in args for entry in own(arg)]
        if op == "permute":
            return list(map(own(args[0]).__getitem__, map(node.attr.source, range(width))))
        assert op == "contract", op
        left, right = own(args[0]), own(args[1])
        (by_row, left_step), (by_column, right_step) = node.attr.left_strides, node.attr.right_strides
        return [
            self._sum(
                *(
                    self._product(left[row * by_row + k * left_step], right[column * by_column + k * right_step])
                    for k in range(node.attr.inner)
                )
            )
            for row in range(node.attr.rows)
            for column in range(node.attr.columns)
        ]

    def _sum(self, *polynomials: Polynomial) -> Polynomial:
        self._count(sum(map(len, polynomials)))
        return _collected(term for each in polynomials for term in each.items())

    def _product(self, left: Polynomial, right: Polynomial) -> Polynomial:
        self._count(len(left) * len(right))

        def times(a: Monomial, b: Monomial) -> Monomial:
            return tuple(sorted(a + b, key=lambda entry: (self._ranks[entry[0]], entry[1])))

        return _collected(
            ((times(a[0], b[0]), times(a[1], b[1])), y if x is self._one else x if y is self._one else mul(x, y))
            for a, x in left.items()
            for b, y in right.items()
        )

    def _count(self, terms: int) -> None:
        self._terms += terms
        if self._terms > _MOST_TERMS:
            raise TooManyTerms


def _negated(polynomial: Polynomial) -> Polynomial:
    return {key: neg(term) for key, term in polynomial.items()}


def _collected(terms: Iterable[tuple[tuple[Monomial, Monomial], Node]]) -> Polynomial:
    found: Polynomial = {}
    for key, term in terms:
        found[key] = add(found[key], term) if key in found else term
    return found


def vector_of(entries: Iterable[Entry]) -> Node:
    """The entries as one vector, made of as few slices and repeats as they allow."""
    runs: list[tuple[Node, list[int]]] = []
    for node, position in entries:
        run = runs[-1][1] if runs and runs[-1][0] is node else None
        if run and position - run[-1] in ((0, 1) if len(run) == 1 else (run[1] - run[0],)):
            run.append(position)
        else:
            runs.append((node, [position]))
    return concat(*(expand(extract(node, run[0], run[-1] - run[0] + 1), len(run)) for node, run in runs))


def values_of(monomials: Iterable[Monomial], dtype: DType) -> Node:
    """A vector with the value of each monomial."""

    def of_one_degree(run: Sequence[Monomial]) -> Node:
        factors = list(map(vector_of, zip(*run, strict=True)))
        return functools.reduce(mul, factors) if factors else expand(graph.constant(1, dtype), len(run))

    return concat(*(of_one_degree(list(run)) for _, run in itertools.groupby(monomials, len)))

"""The graph-rewriting helper, the table of operations, and the shapes of a Program's results."""

import re
from pathlib import Path

import pytest

import portalazy
from portalazy._compiler.autodiff.reverse import adjoints
from portalazy._compiler.functions.complex_dispatch import from_parts
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM
from portalazy._compiler.ir.monoids import Sum, TopK
from portalazy._compiler.ir.op_table import OPS
from portalazy._compiler.ir.ops import add, exp, mul
from portalazy._compiler.ir.program import Fold, program

X, Y, Z = (graph.array_input(slot, "float32", 3, axes) for slot, axes in enumerate((ROW, COLUMN, ROW)))


def test_rewrite_visits_each_node_of_a_deep_shared_graph_once():
    def doubled(node):
        for _ in range(3000):
            node = add(node, node)
        return node

    visited = []

    def rule(node, args):
        visited.append(node)
        return Y if node is X else graph.with_args(node, args)

    assert graph.rewrite([doubled(X)], rule) == (doubled(Y),)
    assert len(visited) == 3001


def test_rewrite_stops_at_nodes_that_are_refused_or_done():
    def rule(node, args):
        return Z if node is X else graph.with_args(node, args)

    roots = [add(exp(X), X), exp(X)]
    assert graph.rewrite(roots, rule, lambda node: node.op != "exp") == (add(exp(X), Z), exp(X))
    done = {exp(X): mul(X, X)}
    assert graph.rewrite(roots, rule, done=done) == (add(mul(X, X), Z), mul(X, X))
    assert done[X] is Z


def test_every_operation_that_the_source_makes_has_a_row():
    sources = Path(portalazy.__file__).parent.rglob("*.py")
    made = {name for path in sources for name in re.findall(r'\bmake\(\s*"(\w+)"', path.read_text())}
    assert {"gather", "complex", "sum"} <= made <= OPS.keys()


def test_a_complex_node_is_not_taken_for_a_constant_by_differentiation():
    with pytest.raises(TypeError, match="taken apart"):
        adjoints([(from_parts(X, Z), X)], frozenset([0]))


def test_result_shapes():
    value = (mul(X, Y),)
    folds = program(
        Fold(TopK(2), value),
        Fold(Sum(), value, COLUMN, summed_axes=(-2,)),
        Fold(Sum(), value, UNIFORM, keeps_batch=False),
    )
    assert folds.result_shapes((4, 5), 10, 20) == [(4, 5, 10, 6), (4, 5, 10, 6), (1, 5, 20, 3), (1, 1, 1, 3)]

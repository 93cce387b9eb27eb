"""The whole table of operations: the elementwise rows of ops.py, and rows for the structural operations.

The two halves are apart because the structural derivatives are built with elementwise operations.
"""

from functools import partial
from typing import NoReturn

from portalazy._compiler.ir import interval_rules as rules
from portalazy._compiler.ir import vector_ops
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.op_facts import Care, Kind, Op, Trait, Zero, least_operand, same_sign
from portalazy._compiler.ir.ops import ELEMENTWISE_OPS
from portalazy._compiler.ir.promotion import cast


def _no_derivative(g: Node, y: Node, *operands: Node) -> NoReturn:
    raise TypeError(f"A {y.op!r} node must be taken apart before it is differentiated.")


_structural = partial(Op, cost=0)
_copy = partial(_structural, sign=same_sign, exponent=max, least=least_operand)
_COPIES = Trait.LINEAR | Trait.SELECTS | Trait.KEEPS_RELATIVE_ERROR | Trait.KEEPS_INFINITY

# fmt: off
_STRUCTURAL_OPS: dict[str, Op] = {
    "cast": _copy(Kind.CONVERSION, derivative=lambda g, y, x: (cast(g, x.dtype),),
                  zero=Zero.FIRST, traits=Trait.KEEPS_RELATIVE_ERROR, interval=rules.cast),
    "expand": _copy(Kind.CONVERSION, derivative=lambda g, y, x: (g,), zero=Zero.FIRST, traits=_COPIES,
                    interval=rules.expand),
    "extract": _copy(Kind.VECTOR, derivative=vector_ops.extract_derivative, zero=Zero.FIRST, traits=_COPIES,
                     interval=rules.rearranged),
    "concat": _copy(Kind.VECTOR, derivative=vector_ops.concat_derivative, zero=Zero.ALL, traits=_COPIES,
                    interval=rules.concat),
    "permute": _structural(Kind.VECTOR, derivative=lambda g, y, x: (vector_ops.permute(g, *y.attr.inverse),),
                           zero=Zero.FIRST, traits=Trait.LINEAR, interval=rules.rearranged),
    # A kernel's sums start from +0, so a sum of negative zeros is positive: only a positive sign is kept.
    "reduce": _structural(Kind.VECTOR, derivative=vector_ops.reduce_derivative, node_cost=lambda y: y.args[0].width,
                          zero=Zero.FIRST, sign=lambda signs: max(signs[0], 0), traits=Trait.ROUNDS,
                          interval=rules.reduce),
    "contract": _structural(Kind.VECTOR, derivative=vector_ops.contract_derivative,
                            node_cost=lambda y: y.width * y.attr.inner, zero=Zero.ANY, traits=Trait.ROUNDS,
                            interval=rules.contract),
    "recurrence": _structural(Kind.VECTOR, derivative=lambda g, y, *operands: y.attr.adjoints(g, y, *operands),
                              node_cost=lambda y: y.attr.cost),  # See functions/soft_dtw.py.
    "complex": _structural(Kind.VECTOR, derivative=_no_derivative),  # See functions/complex_dispatch.py.

    # A table's entry. Its adjoint goes to a `Scatter`, and not to an operand.
    "gather": Op(Kind.LOOKUP, cost=16, interval=rules.gather),
    "rank": Op(Kind.LOOKUP, cost=16, interval=rules.rank),  # A binary search in a sorted table.
    "check": _structural(Kind.LOOKUP, care=(Care.EXACT,) * 4),  # An index, which the kernel reports if it is bad.

    "input": _structural(Kind.LEAF, traits=Trait.NEVER_UNDERFLOWS),
    "constant": _structural(Kind.LEAF, traits=Trait.NEVER_UNDERFLOWS),
    "iota": _structural(Kind.LEAF),  # 0, 1, 2, ... along the vector axis.
    "step": _structural(Kind.LEAF),  # The column's index: see transforms/edge_lists.py.
    "listed": _structural(Kind.LEAF),  # The current edge's entry in an edge list: see domains.py.
    "term": _structural(Kind.LEAF),  # A placeholder: see `monoids.exponential_term`.
    "sum": _structural(Kind.LEAF),  # A placeholder: see transforms/factoring.py.
}
# fmt: on

OPS = ELEMENTWISE_OPS | _STRUCTURAL_OPS


def op_of(node: Node) -> Op:
    return OPS[node.op]


def has_trait(node: Node, trait: Trait) -> bool:
    return trait in OPS[node.op].traits

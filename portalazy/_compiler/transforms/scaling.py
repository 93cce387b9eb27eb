"""Keeps a CPU's sums of exponentials clear of subnormal numbers, by computing a large multiple of them.

An x86 takes a hundred cycles over a product that is subnormal, and a narrow kernel makes many, by multiplying 1e-37
with ordinary numbers. Flushing those to zero would also lose values that a later factor brings back. So the exponential
comes out `SCALE` times too large, at no cost, and the runner scales the sum back. A power of two changes no rounding.
If a scaled sum overflows, it is not finite, and the call runs again as it was written.

A product of two exponentials can be subnormal under any scale, so it is set to 0 wherever the unscaled product is 0.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import PAIR, Node
from portalazy._compiler.ir.monoids import ScaledSoftmaxAverage, SoftmaxAverage, Sum
from portalazy._compiler.ir.op_facts import Trait
from portalazy._compiler.ir.op_table import has_trait
from portalazy._compiler.ir.ops import SCALE, apply, mul
from portalazy._compiler.ir.program import Fold, Program, program

_EXPONENTIALS = ("exp", "sigmoid")


class Scaled(NamedTuple):
    """A Program some of whose results are `SCALE` times too large."""

    program: Program
    results: tuple[int, ...]  # The positions of the results to scale back.
    averages: tuple[int, ...]  # The positions of the results in which the scale cancels, unless a sum overflowed.


@cache
def scaled(original: Program) -> Scaled | None:
    """The Program with its exponentials scaled up.

    None if no sum is linear in an exponential, or if too much would be computed both with the scale and without.
    """
    if all(fold.monoid == SoftmaxAverage() for fold in original.folds) and not original.scatters:
        return _scaled_softmax(original)
    scalable: dict[Node, tuple[int, ...]] = {}  # For each node that can be scaled, the operands that are then scaled.
    for node in original.nodes:
        if node.axes == PAIR and node.dtype.is_float and (operands := _operands_to_scale(node, scalable)) is not None:
            scalable[node] = operands
    chosen = [fold for fold in original.folds if isinstance(fold.monoid, Sum) and fold.values[0] in scalable]
    if not chosen:
        return None

    def rebuilt(shared: set[Node]) -> Program:
        def scale(node: Node, large: tuple[Node, ...]) -> Node:
            if node.width == 1 and node.op in ("mul", "square") and all(arg in scalable for arg in node.args):
                return mul(large[0], apply("unless_vanishing", large[0], node.args[-1]))
            if scalable[node]:
                args = list(node.args)
                for k in scalable[node]:
                    args[k] = large[k] if args[k] in scalable else mul(args[k], SCALE)
                return graph.with_args(node, tuple(args))
            if node.op == "exp":
                return apply("scaled_exp_from", node) if node in shared else apply("scaled_exp", *node.args)
            return mul(node, SCALE)

        new: dict[Node, Node] = {}
        graph.rewrite((fold.values[0] for fold in chosen), scale, scalable.__contains__, new)
        sinks = (replace(sink, values=(new[sink.values[0]],)) if sink in chosen else sink for sink in original.sinks)
        return program(*sinks, conditions=original.conditions)

    result = rebuilt(shared=set(rebuilt(set()).nodes))
    if result.pair_cost > 1.1 * original.pair_cost:
        return None
    owners: list[Fold] = [fold for fold in original.folds for _ in fold.results]
    return Scaled(result, tuple(number for number, fold in enumerate(owners) if fold in chosen), ())


def _scaled_softmax(original: Program) -> Scaled:
    folds = (replace(fold, monoid=ScaledSoftmaxAverage()) for fold in original.folds)
    fields = list(enumerate((field.name, fold.finishes) for fold in original.folds for field in fold.results))
    averages = tuple(number for number, field in fields if field == ("average", True))
    sums = tuple(number for number, (name, _) in fields if name != "shift" and number not in averages)
    return Scaled(program(*folds, conditions=original.conditions), sums, averages)


def _operands_to_scale(node: Node, known: dict[Node, tuple[int, ...]]) -> tuple[int, ...] | None:
    """The positions of the operands to scale so that the node is scaled, or None if it cannot be.

    `known` has the nodes that can be scaled. An exponential scales itself, and needs no operand.
    """
    if node.op in _EXPONENTIALS:
        return ()
    if node.op == "square":
        return (0,) if node.width == 1 and node.args[0] in known else None
    if node.op in ("mul", "contract", "div"):
        return next(((k,) for k in range(1 if node.op == "div" else 2) if node.args[k] in known), None)
    if node.op in ("add", "sub") and any(arg in known and arg.op not in _EXPONENTIALS for arg in node.args):
        return (0, 1)  # The other term is multiplied by the scale. That is not worth it for `1 + exp(x)`.
    if has_trait(node, Trait.LINEAR) or node.op == "where" or (node.op, node.attr) == ("reduce", "add"):
        terms = [k for k in range(node.op == "where", len(node.args)) if not _is_zero(node.args[k])]
        return tuple(terms) if terms and all(node.args[k] in known for k in terms) else None
    return None


def _is_zero(node: Node) -> bool:
    return (node.args[0] if node.op == "expand" else node) is graph.constant(0, node.dtype)

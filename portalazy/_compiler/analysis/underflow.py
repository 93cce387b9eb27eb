"""Finds the values that are so small, when they underflow, that taking them for zero changes no result.

`exp(-sqrt(D))` is 1 for any subnormal D, so its root needs no guard. But `sqrt(D) * 1e20` needs one. The analysis goes
from the results back to the inputs, and its sizes are binary exponents.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from portalazy._compiler.analysis.ranges import FORMATS, Ranges
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.monoids import LogSumExp
from portalazy._compiler.ir.op_facts import Trait
from portalazy._compiler.ir.op_table import has_trait
from portalazy._compiler.ir.program import Fold, Program


class Slack(NamedTuple):
    """How wrong a value may be without changing any result, as binary exponents."""

    error: float  # It may be off by this much, whatever its size.
    vanishing: float  # It may be taken for zero if it is below this size.


_NONE, _ANY = Slack(-math.inf, -math.inf), Slack(math.inf, math.inf)
_LOGIT_SLACK = Slack(-60, -60)  # Far below the rounding of the sum that it goes into.


def roots_needing_no_guard(program: Program, ranges: Ranges) -> list[Node]:
    """The estimated square roots whose operand is never subnormal, or can be taken for zero if it is."""
    estimates = [node for node in program.nodes if node.op == "sqrt_estimate"]
    slack = _slacks(dict.fromkeys(program.roots, _NONE), ranges) if estimates else {}
    return [
        node
        for node in estimates
        if max(2 * slack[node].vanishing, ranges.least(node.args[0])) >= -FORMATS[node.dtype].largest
    ]


def may_flush(program: Program, ranges: Ranges) -> bool:
    """Whether a kernel with exponentials can run in flush-to-zero mode, which saves each of them an instruction."""
    # The values that transforms/scaling.py has scaled up. If one is still subnormal, the user's unscaled value is 0.
    scaled: set[Node] = set()
    for node in program.nodes:
        if node.op.startswith("scaled_exp") or not scaled.isdisjoint(node.args):
            scaled.add(node)
    roots = dict.fromkeys(program.conditions, _NONE)
    for sink in program.sinks:
        value, *others = sink.values
        if isinstance(sink, Fold) and isinstance(sink.monoid, LogSumExp) and not others:
            # The Program that only merges states has a bare input in place of the `rounded` node.
            roots.setdefault(value.args[0] if value.args else value, _LOGIT_SLACK)
        elif value in scaled:
            roots[value] = _NONE
        else:
            return False
    slack = _slacks(roots, ranges)
    return all(
        has_trait(node, Trait.SELECTS)
        or has_trait(node, Trait.NEVER_UNDERFLOWS)
        or node in scaled
        or not node.dtype.is_float
        or ranges.exponent(node) < math.inf
        or max(slack[node].vanishing, ranges.least(node)) >= -FORMATS[node.dtype].largest
        for node in graph.walk(roots)
    )


def _slacks(roots: Mapping[Node, Slack], ranges: Ranges) -> dict[Node, Slack]:
    """Each node's slack, which is the least that any of its users allows."""
    slack: dict[Node, Slack] = defaultdict(lambda: _ANY, roots)
    for node in reversed(graph.walk(roots)):
        for position, arg in enumerate(node.args):
            error, vanishing = _operand_slack(node, position, slack[node], ranges) if node.dtype.is_float else _NONE
            slack[arg] = Slack(min(slack[arg].error, error), min(slack[arg].vanishing, max(error, vanishing)))
    return slack


def _operand_slack(node: Node, position: int, slack: Slack, ranges: Ranges) -> Slack:
    """The slack that a node with this slack allows its operand at `position`. An unlisted operation allows none."""
    negligible = -FORMATS[node.dtype].digits - 2  # A term of this size is lost in rounding when it is added to 1.
    if has_trait(node, Trait.EXPONENTIAL):
        return Slack(negligible, negligible)
    if has_trait(node, Trait.SELECTS):
        return slack if node.op not in ("minimum", "maximum") else Slack(slack.error, slack.error)
    if node.op in ("sqrt_estimate", "sqrt_flushed"):
        return Slack(2 * slack.error, 2 * slack.vanishing)
    if node.op == "square":
        return Slack(-math.inf, slack.vanishing / 2)
    if node.op == "mul":
        factor = ranges.exponent(node.args[1 - position])
        return Slack(slack.error - factor, slack.vanishing - factor) if factor < math.inf else _NONE
    if node.op in ("add", "sub"):
        error = max(slack.error, ranges.least(node.args[1 - position]) + negligible)
    elif node.op == "fma" and position == 2:
        error = slack.error
    elif node.op == "fma" and (factor := ranges.exponent(node.args[1 - position])) < math.inf:
        error = max(slack.error, ranges.least(node.args[2]) + negligible) - factor
    elif node.op == "reduce":
        error = slack.error - math.log2(node.args[0].width)
    else:
        return _NONE
    return Slack(error, error)

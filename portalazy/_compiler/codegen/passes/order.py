"""The passes that take a kernel's body from the emitters to the printer, in order."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from portalazy._compiler.codegen.passes import inlining, outlining, register_promotion, unrolling
from portalazy._compiler.codegen.passes.register_promotion import Allocation
from portalazy._compiler.codegen.tree.expr import MathFunction
from portalazy._compiler.codegen.tree.statements import Body, Function
from portalazy._compiler.planning.plan import Plan


class Finished(NamedTuple):
    body: Body
    functions: tuple[Function, ...]  # Those that were outlined from it.
    not_inlined: frozenset[MathFunction]


def run_passes(
    body: Body, plan: Plan, allocation: Allocation, shared_arrays: Collection[str], passable: Mapping[str, str]
) -> Finished:
    """Run every pass on a kernel's body. `allocation` comes from `register_promotion.allocate`.

    `shared_arrays` names the memory whose addresses may be the same for every row and column. `passable` has the
    declaration of each variable that an outlined function may take as an argument.
    """
    body = register_promotion.spill(body, allocation, plan)
    body = unrolling.unroll_for_registers(body, allocation, shared_arrays)
    body = unrolling.choose_pragmas(body, plan)
    not_inlined = inlining.not_inlined(body)
    body, functions = outlining.outline(body, plan, passable)
    body, functions = outlining.without_const(body, functions)
    return Finished(body, functions, not_inlined)

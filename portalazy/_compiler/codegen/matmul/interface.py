"""Which writer a Plan's long sums go to."""

from __future__ import annotations

from typing import TYPE_CHECKING

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.codegen.matmul.cpu_registers import RegisterTiles
from portalazy._compiler.codegen.matmul.gpu_local import LocalTiles, TiledCode
from portalazy._compiler.codegen.matmul.tensor_cores import TensorTiles
from portalazy._compiler.codegen.passes.register_promotion import Allocation
from portalazy._compiler.planning.gpu_tiles import TiledPlan
from portalazy._compiler.planning.planner import Plan

if TYPE_CHECKING:
    from portalazy._compiler.codegen.expressions import Expressions


def code_for(plan: Plan, allocation: Allocation | None) -> KernelBuilder:
    return TiledCode(plan) if isinstance(plan, TiledPlan) else KernelBuilder(plan, allocation)


def for_long_sums(code: KernelBuilder, inputs: Inputs, expressions: Expressions) -> RegisterTiles | LocalTiles:
    if not (isinstance(code, TiledCode) and isinstance(code.plan, TiledPlan)):
        return RegisterTiles(code, inputs, expressions)
    return (TensorTiles if code.plan.uses_tensor_cores else LocalTiles)(code, inputs, expressions)

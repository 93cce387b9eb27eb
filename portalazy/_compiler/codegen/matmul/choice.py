"""Chooses the implementation of `Matmul` that a Plan asks for."""

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.codegen.matmul.cpu_registers import RegisterTiles
from portalazy._compiler.codegen.matmul.gpu_local import LocalTiles
from portalazy._compiler.codegen.matmul.gpu_neighbours import NeighbourTiles
from portalazy._compiler.codegen.matmul.interface import Matmul
from portalazy._compiler.codegen.matmul.tensor_cores import TensorTiles
from portalazy._compiler.codegen.matmul.tensor_layers import TensorLayers
from portalazy._compiler.codegen.values import Values
from portalazy._compiler.planning.gpu_tiles import TiledPlan
from portalazy._compiler.planning.tensor_layers import TensorLayersPlan


def matmul_for(code: KernelBuilder, inputs: Inputs, values: Values) -> Matmul:
    if isinstance(code.plan, TensorLayersPlan):
        return TensorLayers(code, inputs, values)
    if not isinstance(code.plan, TiledPlan):
        return RegisterTiles(code, inputs, values)
    if code.plan.uses_tensor_cores:
        return TensorTiles(code, inputs, values)
    return (NeighbourTiles if code.plan.shared else LocalTiles)(code, inputs, values)

"""Runs the small Programs of a far field on one device, and joins their arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning.target import Policy
from portalazy._compiler.transforms.per_point import per_point
from portalazy._runtime.call import Call, Memory
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import prepare
from portalazy.backends.interface import Backend


class Place(NamedTuple):
    """Where the arrays live, and the device that computes with them."""

    memory: Memory
    backend: Backend
    policy: Policy

    def call(self, program: Program, rows: int, columns: int, batch: tuple[int, ...] = ()) -> Call:
        return Call(program, batch, rows, columns, self.memory, self.backend, checks_input=False, policy=self.policy)

    def run(self, call: Call, values: Sequence[Any]) -> list[Any]:
        return traverse(call, values, prepare(call, values))

    def at_points(self, node: Node, points: int, values: Sequence[Any], checks_input: bool) -> Any:
        """The values (points, width) of a formula that depends on one point at most."""
        if node.op == "input" and node.axes and node.attr.storage == node.dtype.label:
            return values[node.attr.slot]
        return self.run(self.call(per_point(node), points, 1)._replace(checks_input=checks_input), values)[0]

    def adopt(self, array: NDArray[Any], dtype: DType) -> Any:
        with np.errstate(over="ignore", under="ignore"):
            return self.memory.adopt(np.array(array, dtype.label, order="C"))

    def stacked(self, arrays: Sequence[Any]) -> Any:
        """Arrays (..., width), one below the other, as one of the shape (points, width)."""
        whole = self.memory.join([array.reshape(-1) for array in arrays]) if len(arrays) > 1 else arrays[0]
        return whole.reshape(-1, arrays[0].shape[-1])

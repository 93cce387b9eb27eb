"""Gives each of a work-item's arrays a place: private memory while the Plan allows, and then the workspace."""

from collections.abc import Iterable
from dataclasses import replace

from portalazy._compiler.codegen.tree.arrays import Array
from portalazy._compiler.planning.gpu_tiles import TiledPlan
from portalazy._compiler.planning.plan import Plan

_ALIGNMENT = 128


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Memory:
    """Counts the bytes that one work-item has taken, starting with the arrays that are `placed` already."""

    def __init__(self, plan: Plan, placed: Iterable[Array] = ()) -> None:
        self._plan = plan
        self.private_bytes = self.workspace_bytes = 0
        for array in placed:
            self._count(array)

    def place(self, array: Array) -> Array:
        return self._count(array) if self._has_private_room(array) else self.spill(array)

    def spill(self, array: Array) -> Array:
        """The array, moved to the end of the workspace."""
        items = self._plan.group_size
        return self._count(replace(array, memory="workspace", stride=items, offset=self.workspace_bytes * items))

    def _has_private_room(self, array: Array) -> bool:
        # A loop's counter indexes a long array, and a GPU's compiler would put it in scratch memory.
        if isinstance(self._plan, TiledPlan) and array.length > self._plan.unroll_width:
            return False
        # Where the Plan has registers, register promotion has kept the total within bounds.
        return (0 if self._plan.registers else self.private_bytes) + array.size <= self._plan.private_bytes

    def _count(self, array: Array) -> Array:
        self.private_bytes += array.size if array.memory == "private" else 0
        self.workspace_bytes += aligned(array.size) if array.memory == "workspace" else 0
        return array

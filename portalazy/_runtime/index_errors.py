"""Turns a kernel's reports of bad indices into exceptions."""

from collections.abc import Sequence
from typing import Any

from portalazy._compiler.dtypes import DType
from portalazy._compiler.lowering.tables import FAILED
from portalazy._runtime.call import Memory

# The reports of captured graphs. Each replay fills them again, and they live as long as the graph might.
_DEFERRED: list[tuple[Memory, Any, Sequence[DType]]] = []


def check(memory: Memory, reports: Any, dtypes: Sequence[DType]) -> None:
    """Wait for the kernel, and raise what it found. During a capture, leave that to the next lookup outside one."""
    if memory.is_capturing():
        _DEFERRED.append((memory, reports, dtypes))
        return
    for deferred in _DEFERRED:
        if message := _first_error(*deferred):
            deferred[1][...] = 0
            raise IndexError(f"In an earlier replay of a captured graph: {message}")
    if message := _first_error(memory, reports, dtypes):
        raise IndexError(message)


def _first_error(memory: Memory, reports: Any, dtypes: Sequence[DType]) -> str:
    for report, dtype in zip(memory.inspect(reports), dtypes, strict=True):
        if report[0] == FAILED:
            index, size = report[1:2].view(dtype.label)[0], int(report[2])
            if -size <= index < size:
                return f"Index {index!s} into an axis of size {size} is not a whole number. Use .floor() or .round()."
            shown = int(index) if float(index).is_integer() else index
            return f"Index {shown!s} is out of range for an axis of size {size}."
    return ""

"""Turns a kernel's reports of bad indices into exceptions."""

from collections.abc import Sequence
from typing import Any

from portalazy._compiler.dtypes import DType
from portalazy._compiler.lowering.tables import FAILED
from portalazy._runtime.call import Memory


def check(memory: Memory, reports: Any, dtypes: Sequence[DType]) -> None:
    """Wait for the kernel, and raise what it found. A capture cannot wait, so there the device checks each replay."""
    if memory.is_capturing():
        memory.require(reports[:, 0] != FAILED, "portalazy: an index into a table is out of range, or not whole.")
    elif message := _first_error(memory, reports, dtypes):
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

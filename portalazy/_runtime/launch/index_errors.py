"""Turns a kernel's reports of bad indices, integer divisors of 0 and large uint64 values into exceptions."""

from collections.abc import Sequence
from typing import Any

from portalazy._compiler.codegen.gather import FAILED
from portalazy._compiler.functions.bitwise import LARGE_UINT64
from portalazy._compiler.functions.divisions import DIVISOR
from portalazy._compiler.ir.dtypes import DType
from portalazy._runtime.call import Memory


def check(memory: Memory, reports: Any, dtypes: Sequence[DType]) -> None:
    """Wait for the kernel, and raise the first error that it reported.

    Nothing may wait while a CUDA graph is captured, so then the device itself checks each replay.
    """
    if memory.is_capturing():
        message = (
            "portalazy: an index is out of range or not whole, an integer is divided by 0, or a uint64 is too large."
        )
        memory.require(reports[:, 0] != FAILED, message)
        return
    for report, dtype in zip(memory.inspect(reports), dtypes, strict=True):
        if report[0] == FAILED:
            raise _error(report[1:2].view(dtype.label)[0], int(report[2]))


def _error(index: Any, size: int) -> Exception:
    if size == DIVISOR:
        return ZeroDivisionError(
            "Integer division or modulo by zero. Leave those pairs out with .masked(divisor != 0), or divide floats."
        )
    if size == LARGE_UINT64:
        return ValueError(
            "Integers are computed in int64, and a bitwise operation on uint64 gave a value of 2**63 or more. "
            "Only another bitwise operation can take it: count its bits, mask it with & or shift it with >>."
        )
    if -size <= index < size and not float(index).is_integer():
        return IndexError(
            f"Index {index!s} into an axis of size {size} is not a whole number. Use .floor() or .round()."
        )
    shown = int(index) if float(index).is_integer() else index
    return IndexError(f"Index {shown!s} is out of range for an axis of size {size}.")

"""Turns a kernel's reports of bad indices and of integer divisors of 0 into exceptions."""

from collections.abc import Sequence
from typing import Any

from portalazy._compiler.codegen.gather import FAILED
from portalazy._compiler.functions.divisions import DIVISOR
from portalazy._compiler.ir.dtypes import DType
from portalazy._runtime.call import Memory


def check(memory: Memory, reports: Any, dtypes: Sequence[DType]) -> None:
    """Wait for the kernel, and raise the first error that it reported.

    Nothing may wait while a CUDA graph is captured, so then the device itself checks each replay.
    """
    if memory.is_capturing():
        message = "portalazy: an index into a table is out of range, or not whole, or an integer is divided by 0."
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
    if -size <= index < size and not float(index).is_integer():
        return IndexError(
            f"Index {index!s} into an axis of size {size} is not a whole number. Use .floor() or .round()."
        )
    shown = int(index) if float(index).is_integer() else index
    return IndexError(f"Index {shown!s} is out of range for an axis of size {size}.")

"""Rewrites the loops over arrays that a GPU keeps in registers, so that every index is a constant.

Trips are written out one after another, since Intel's compiler ignores a pragma that asks for so many.
"""

import re
import textwrap

from portalazy._compiler.codegen.passes.register_promotion import STORE, Allocation

_LONGEST_RUN = 32  # Of trips whose loads may all start at once.
_DECLARATION = re.compile(r"^(?:\w+\*? \w|union)", re.MULTILINE)
_SHARED_MEMORY = (r"[py]\d+(?:_local)?", r"(?:left|right)_float\d+", "parking")


def for_registers(allocation: Allocation, counter: str, count: int | str, body: str) -> str:
    """The loop's text, or nothing if it can stay as it is."""
    if counter in allocation.unrolled:
        return _written_out(allocation, counter, int(count), body, allocation.unrolled[counter])
    if counter in allocation.guarded:
        return _with_guarded_stores(allocation, counter, int(count), body)
    if any(f"{name}[{counter}]" in body for name in allocation.in_registers):  # Only a pause adds to the draft's loops.
        return _written_out(allocation, counter, int(count), body, "row_tile")
    return ""


def _block(header: str, body: str) -> str:
    return f"{header}{{\n{textwrap.indent(body, '    ')}\n}}"


def _trips(counter: str, count: int, body: str) -> list[str]:
    pieces = re.split(rf"\b{counter}\b", body)
    return [str(trip).join(pieces) for trip in range(count)]


def _written_out(allocation: Allocation, counter: str, count: int, body: str, clock: str) -> str:
    """Every weight now has a fixed address, and compilers would load them all ahead of the loop around, or once for
    two products, and run out of registers. An offset that they cannot know to be 0 keeps each load in its place."""
    moved, in_memory = 0, "|".join((*_SHARED_MEMORY, *sorted(allocation.in_workspace)))
    if clock:
        body, moved = re.subn(rf"\b({in_memory})(?=\[| \+)", r"(\1 + zero)", body)
    trips = _trips(counter, count, _block("", body) if _DECLARATION.search(body) else body)
    runs = ("\n".join(trips[first : first + _LONGEST_RUN]) for first in range(0, count, _LONGEST_RUN))
    text = "\n#ifdef KEEP_ORDER\nKEEP_ORDER();\n#endif\n".join(runs)
    return _block("", f"const int zero = (int)(({clock} + {counter[1:]}) >> 62) * 4;\n{text}") if moved else text


def _with_guarded_stores(allocation: Allocation, counter: str, count: int, body: str) -> str:
    """A whole layer written out takes seconds to compile. Only the stores need be, each set behind a test of the trip.

    The array is cleared first, or what it held for the last column would seem to be needed until now.
    """
    lines = body.splitlines()
    stores = [found for found in map(STORE.fullmatch, lines) if found and found[1] in allocation.in_registers]
    clears = _trips(counter, count, "\n".join(f"{store[1]}{store[2]} = 0;" for store in stores))
    moves = _trips(counter, count, "\n".join(store[0] for store in stores))
    kept = [line for line in lines if line not in {store[0] for store in stores}]
    tests = [_block(f"if ({counter} == {trip}) ", move) for trip, move in enumerate(moves)]
    header = f"#pragma unroll 1\nfor (int {counter} = 0; {counter} < {count}; {counter}++) "
    return "\n".join((*clears, _block(header, "\n".join((*kept, *tests)))))

"""A `fold` that can stop after any tile of columns, and go on in a later launch with the same bits.

A group's work is a line of positions: one for each tile of columns in its split, for each of its tiles of rows in turn.
A launch takes the positions from `begin` to `end`. If it stops within a tile of rows, each work-item parks its private
state in global memory. State in the workspace stays where it is, so the next launch must take the same groups.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from portalazy._compiler.codegen.builder import KernelBuilder

_ALIGNMENT = 128


class Parking(NamedTuple):
    save: str
    restore: str
    size: int  # In bytes, for each group.


def parking(code: KernelBuilder, identities: Sequence[str]) -> Parking:
    """The state is whatever the identities fill. Work-items interleave their entries, as in the workspace."""
    mentioned, items = set(re.findall(r"\w+", "\n".join(identities))), code.plan.group_size
    saves, restores, size = [], [], 0
    for array, kind, length, array_bytes in code.private_arrays:
        if array.name not in mentioned:
            continue
        copy = f" * {array.copies} + @" if array.copies else ""
        place = f"((GLOBAL {kind}*)(parking + {size}))[(({{}}){copy}) * {items} + ITEM_ID]"
        saves.append(code.repeat(length, lambda k: code.unrolled(f"{place.format(k)} = {array(k)};")))  # noqa: B023
        restores.append(code.repeat(length, lambda k: code.unrolled(f"{array(k)} = {place.format(k)};")))  # noqa: B023
        size += -(-array_bytes * items // _ALIGNMENT) * _ALIGNMENT
    return Parking("\n".join(saves), "\n".join(restores), size)

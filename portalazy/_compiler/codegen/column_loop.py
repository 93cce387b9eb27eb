"""The loops over the columns of one tile. In them, `t` is a column's place in the tile and `j` is its number."""

from portalazy._compiler.codegen.tree.expr import Operand
from portalazy._compiler.codegen.tree.statements import Code, Decl, For, Unroll, constants, for_

COLUMN_COUNTER = "t"
COLUMN_NUMBER = constants("i64", j="tile_start + t")


def at_column(place: Operand) -> tuple[Decl, Decl]:
    """Declare `t` and `j`, for code that has no loop over them."""
    return constants("int", t=place), COLUMN_NUMBER


def each_column(*body: Code, after_blocks_of: int = 1, unroll: int | Unroll = 1) -> For:
    """The loop over a tile's columns, or over those that `each_block` leaves."""
    start = _end_of_blocks(after_blocks_of) if after_blocks_of > 1 else 0
    return for_(COLUMN_COUNTER, start, "tile_length", COLUMN_NUMBER, *body, unroll=unroll, position="j")


def each_block(size: int, *body: Code) -> For:
    """The loop over a tile's whole blocks of `size` columns. `block` is the place of a block's first column.

    Counting blocks in place of columns saves a few loads on NVRTC 13.5, and costs more on 13.0.
    """
    return for_("block", 0, _end_of_blocks(size), *body, step=size, unroll=1)


def each_in_block(size: int, *body: Code) -> For:
    """The unrolled loop over a block, whose counter is `e`. It declares neither `t` nor `j`."""
    return for_("e", 0, size, *body, unroll=Unroll.FULL)


def each_column_in_block(size: int, *body: Code) -> For:
    """As `each_in_block`, with `t` and `j`."""
    return for_("e", 0, size, at_column("block + e"), *body, unroll=Unroll.FULL, position="j")


def _end_of_blocks(size: int) -> str:
    return f"tile_length / {size} * {size}"

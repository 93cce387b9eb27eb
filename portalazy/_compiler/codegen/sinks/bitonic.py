"""The loops of the bitonic network that sorts `size` waiting candidates, and merges them into as many kept entries.

Both orders make the same exchanges. An exchange reads three variables: `run`, the length of the sorted runs that are
being made, which is `2 * size` for the last merge; `gap`, how far apart its two entries are; and `pair`, its number
among the exchanges of that gap. Without the pragmas, NVRTC unrolls the whole network and takes half a minute.
"""

from portalazy._compiler.codegen.tree.expr import Operand, c
from portalazy._compiler.codegen.tree.statements import Code, Jump, constants, for_, if_, loop, variables

BLOCK = 64  # This many vectors of entries stay in the L1 cache.


def pass_by_pass(size: int, exchange: Code) -> Code:
    """Each gap goes through the whole list."""
    pairs = for_("pair", 0, f"(gap == {size} ? {size} : {size // 2})", exchange, unroll=1)
    return loop(variables("int", run=2), f"run <= {2 * size}", "run *= 2", _each_gap(pairs), unroll=1)


def depth_first(size: int, exchange: Code, is_used: Operand) -> Code:
    """The order of a recursive sort, which finishes each part of a long list while that is in cache.

    `is_used` tests whether any candidate waits at the place `base` or after it. An empty run needs no sorting.
    """
    # A gap's exchanges run when the blocks reach the first of the entries that they span.
    reach = constants("int", reach=f"2 * gap > {BLOCK} ? 2 * gap : {BLOCK}")
    pairs = if_("(place & (reach - 1)) == 0", for_("pair", "place / 2", "(place + reach) / 2", exchange, unroll=1))
    # A run is merged as soon as its last block is sorted.
    runs = loop(
        variables("int", run=2),
        f"(done & (run - 1)) == 0 || (done == {size} && run == {2 * size})",
        "run *= 2",
        constants("int", base=f"run > {size} ? 0 : done - (run > {BLOCK} ? run : {BLOCK})"),
        if_(c("!{}", is_used), Jump("continue")),
        for_("place", "base", "done", _each_gap(reach, pairs), step=BLOCK, unroll=1),
        unroll=1,
    )
    return for_("done", BLOCK, size + 1, runs, step=BLOCK, unroll=1)


def _each_gap(*body: Code) -> Code:
    return loop(variables("int", gap="run / 2"), "gap > 0", "gap /= 2", *body, unroll=1)

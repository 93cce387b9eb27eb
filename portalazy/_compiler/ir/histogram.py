"""What a histogram means: a sum over all pairs in which each pair adds to one channel, that of its bin.

Its C is in codegen/sinks/histogram.py.
"""

from dataclasses import dataclass
from typing import Literal

from portalazy._compiler.ir.domains import unchecked_gather
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node, constant
from portalazy._compiler.ir.monoids import ByField, Field, Monoid, Values
from portalazy._compiler.ir.ops import add, apply, both, le, lt, sub, where
from portalazy._compiler.ir.program import Fold
from portalazy._compiler.ir.promotion import cast

ONE = constant(1, DType.INT64)  # The weight that makes a histogram count.
FEWEST_BINS = 16  # No fewer than a vector's lanes, so that each idle lane can add its 0 to a bin of its own.


@dataclass(frozen=True)
class Histogram(Monoid):
    """Adds each pair's weight to the bin of its key. The Program's conditions must keep only keys that have a bin.

    The values are the weight and the key, both scalars, and then those that `method` needs:

    | Method | Values | The bin is |
    |---|---|---|
    | search | a table of each bin's least key, and the number of bins | found by a search of the table |
    | estimate | those two, a position and a margin | `int(position)`, or one less if the fraction is under the margin |
    | digit | a shift | some bits of an integer that has the keys' order: the key itself, or a float's signed bits |
    """

    # A power of two. The bins beyond those in use stay 0, so that one kernel serves many numbers of bins.
    capacity: int
    method: Literal["search", "estimate", "digit"]

    cost = 24
    bounded_values = 1

    @property
    def shortest_split(self) -> int:
        return max(128, self.capacity // 4)  # Each split has bins of its own to clear and to merge.

    def channels(self, values: Values) -> int:
        return self.capacity

    def state(self, values: Values) -> tuple[Field, ...]:
        return (Field("sum", values[0].dtype, differentiable=values[0].dtype.is_float),)

    def adjoints(self, values: Values, results: ByField, given: ByField) -> list[tuple[Node, Node]]:
        return [(values[0], unchecked_gather(given["sum"], self._bin(*values[1:]), 1))]

    def _bin(self, key: Node, table: Node, count: Node, *estimate: Node) -> Node:
        """The key's bin as a formula. A key that has no bin still gets an index that is safe to read at."""
        last = sub(count, 1)
        if estimate:
            position = estimate[0]
            whole = cast(where(both(le(0, position), le(position, self.capacity + 1)), position, 0), DType.INT64)
            found = apply("minimum", whole, last)
            return where(both(lt(0, found), lt(key, unchecked_gather(table, found, 1))), sub(found, 1), found)
        found = constant(0, DType.INT64)
        for bit in reversed(range(self.capacity.bit_length() - 1)):
            further = apply("minimum", add(found, 1 << bit), last)
            found = where(le(unchecked_gather(table, further, 1), key), further, found)
        return found


def is_counting(fold: Fold) -> bool:
    """Whether the fold is a histogram without weights."""
    return isinstance(fold.monoid, Histogram) and fold.values[0] is ONE

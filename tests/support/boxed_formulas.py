"""Evaluates formulas, and their bounds over boxes of columns, with real kernels.

The formulas are graphs. A row input's array has the shape (boxes, rows, width), a column input's (boxes, columns,
width), and a parameter's (boxes, 1, width): each box of columns has rows and parameters of its own.
"""

from collections import defaultdict

import numpy as np

from portalazy._compiler.analysis import bounds
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import apply
from portalazy._compiler.ir.program import Fold, program
from portalazy._compiler.ir.promotion import cast
from portalazy._compiler.ir.vector_ops import concat
from portalazy._runtime.call import Call
from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.strategies.dispatch import launch


def evaluated(nodes, values, batch, rows, device):
    """Each node's values against a single column, as (*batch, rows, width). One kernel computes them all."""
    by_dtype = defaultdict(list)
    for node in dict.fromkeys(nodes):
        by_dtype[DType.FLOAT32 if node.dtype == DType.BOOL else node.dtype].append(node)
    folds = [
        Fold(Sum(one_term=True), (apply("exact", concat(*(cast(node, dtype) for node in group))),))
        for dtype, group in by_dtype.items()
    ]
    results, _ = launch(Call(program(*folds), batch, rows, 1, HOST_MEMORY, device), values)
    found = {}
    for group, result in zip(by_dtype.values(), results, strict=True):
        ends = np.cumsum([node.width for node in group])
        for node, part in zip(group, np.split(result, ends[:-1], -1), strict=True):
            found[node] = part.astype(node.dtype.label)
    return [found[node] for node in nodes]


class Boxed:
    """A Program, with its bounds and their kernels."""

    def __init__(self, whole, slots, device, ranges=None):
        self.whole, self.device = whole, device
        self.features = bounds.candidate_features(whole)
        numbered = enumerate(self.features, slots)
        boxes = [graph.array_input(slot, each.dtype.label, 2 * each.width, COLUMN) for slot, each in numbered]
        self.bounds = bounds.of(whole, self.features, boxes, ranges)

    def _sizes(self, values):
        shapes = {leaf.axes: values[leaf.attr.slot].shape for leaf in self.whole.inputs if leaf.axes}
        return *shapes[ROW][:2], shapes[COLUMN][1]

    def at_pairs(self, nodes, values):
        """Each node's values, as (boxes, columns, rows, width)."""
        count, rows, columns = self._sizes(values)
        by_column = {leaf.attr.slot for leaf in self.whole.inputs if leaf.axes == COLUMN}
        spread = [
            np.expand_dims(value, 2 if slot in by_column else 1) if isinstance(value, np.ndarray) else value
            for slot, value in enumerate(values)
        ]
        return evaluated(nodes, spread, (count, columns), rows, self.device)

    def at_boxes(self, nodes, values):
        """The values of each node of the bounds, as (boxes, 1, rows, width)."""
        count, rows, columns = self._sizes(values)
        features = evaluated(graph.transposed(self.features), values, (count,), columns, self.device)
        boxes = [np.concatenate([each.min(1), each.max(1)], -1)[:, None] for each in features]
        return [each[:, None] for each in evaluated(nodes, [*values, *boxes], (count,), rows, self.device)]

    def of_values(self, values):
        """A `ValueBounds` of arrays for each value."""
        found = iter(self.at_boxes([field for value in self.bounds.values for field in value], values))
        return [bounds.ValueBounds(*(next(found) for _ in value)) for value in self.bounds.values]


def sums_of(nodes):
    return program(*(Fold(Sum(), (node,)) for node in nodes))


def violations(value, bound):
    """The names of the fields of `bound` that the values at some pair contradict, each with the first such pair."""
    size = value if value.dtype == bool else np.abs(value)
    wrong = {
        "low": ~bound.unknown & ~(bound.low <= value),
        "high": ~bound.unknown & ~(value <= bound.high),
        "magnitude": ~bound.unknown & ~(size <= bound.magnitude),
        "peak": ~bound.unknown & ~(size <= bound.peak),
        "nonfinite": ~bound.nonfinite & ~np.isfinite(value),
        "zero": bound.zero & (value != 0),
    }
    return {name: tuple(np.argwhere(places)[0]) for name, places in wrong.items() if places.any()}


def hard_values(random, leaves, boxes=96, rows=16, columns=6):
    """An array for each input. Boxes come in every size and place, and a third of them have special values."""
    scale = random.choice([1, 1, 1, 1, 3, 30, 1e-3, 1e4, 1e-20, 1e19, 1e-38, 1e37], (boxes, 1, 1))
    spread = random.choice([0, 1e-7, 1e-6, 1e-3, 0.1, 0.5, 2], (boxes, 1, 1))
    is_lattice, is_special = random.random((2, boxes, 1, 1)) < np.array([0.2, 0.3])[:, None, None, None]
    values = []
    for leaf in leaves:
        shape = boxes, {ROW: rows, COLUMN: columns}.get(leaf.axes, 1), leaf.width
        array = random.normal(size=shape)
        if leaf.axes == COLUMN:
            array = array[:, :1] + spread * random.normal(size=shape)
        array = np.where(is_lattice, np.round(array * 2) / 2, array)
        if leaf.dtype.is_float:
            limits = np.finfo(leaf.dtype.label)
            stretch = 8 if leaf.dtype == DType.FLOAT64 else 1
            array *= np.where(
                random.random((boxes, 1, 1)) < 0.25, 1, scale ** np.where(abs(np.log10(scale)) > 9, stretch, 1)
            )
            specials = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, limits.max, -limits.max, limits.smallest_subnormal]
        else:
            array = np.round(array * np.clip(3 * scale, 3, 1e17)).astype(np.int64)
            specials = [0, 1, -1, 2**63 - 1, -(2**63), 2**62, 2**31, -(2**32)]
        replaced = is_special & (random.random(shape) < (0.15 if leaf.axes != COLUMN else 0.04))
        with np.errstate(over="ignore"):
            values.append(np.where(replaced, random.choice(specials, shape), array).astype(leaf.attr.storage))
    return values

"""Histograms of a formula's values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from portalazy._compiler.functions import whole_matrix
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.half_types import half_type
from portalazy._compiler.ir.histogram import FEWEST_BINS, ONE
from portalazy._compiler.ir.ops import apply
from portalazy._frontend.evaluation import all_pairs, bin_edges, reductions, totals
from portalazy._frontend.evaluation.all_pairs import Dims
from portalazy._frontend.evaluation.bin_edges import Array
from portalazy._frontend.inputs import formula
from portalazy._frontend.inputs.array_types import dtype_of, is_tensor
from portalazy._frontend.inputs.foreign import is_array_like
from portalazy._frontend.inputs.formula import NO_FRAME, Formula, of_number
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.scalars import whole_number

_MOST_BINS_IN_A_PASS = 2**16  # Each group or work-item has its own copy of the bins.
_ONE = Formula(ONE.handle, (), NO_FRAME)


class Binning:
    """One call of `K.histogram`, with its formulas checked."""

    def __init__(self, library: Library, operand: Formula, weight: Formula | None, dim: Dims) -> None:
        self._library = library
        self._values = all_pairs.ordered(library, "histogram", operand)
        own_float = self._values.node.dtype if self._values.node.dtype.is_float else None
        self._weight = _ONE if weight is None else all_pairs.ordered(library, "histogram", weight, own_float)
        if half := half_type([operand.node]):  # Kernels compute it in float32, and `dense()` then rounds.
            self._values = formula.apply_to_one(_rounded, self._values, (half,))
        self._axes = all_pairs.axes_of("histogram", [self._values, self._weight], dim)
        if self._weight.node.width > self._values.node.width and len(self._axes.frame.batch) in self._axes.reduced:
            rank = len(self._axes.frame.batch)
            raise ValueError(
                f"The weight is a vector of {self._weight.node.width} at each pair, but the value is a scalar. "
                "For a weight of each row, column or pair, pass Vi(w[:, None]), Vj(w[:, None]) or Vij(w). "
                f"For a histogram of each entry of the vector, pass dim={(rank, rank + 1)}."
            )
        self._memory = self._axes.frame.memory or library.default_memory()
        self.dtype = self._values.node.dtype.label
        self._edge_dtype = "float64" if self.dtype == "int64" else self.dtype

    def results(self, bins: Any, range: Sequence[float] | None, density: bool) -> tuple[Any, Any]:
        """The counts and the edges."""
        library = self._library
        if library.is_tracing():
            counts, edges = self._stand_ins(bins)
        else:
            on_host = self.edges(bins, range)
            passes = [
                all_pairs.bin_totals(library, self._axes, requested)[..., :count]
                for requested, count in self.requests(on_host)
            ]
            counts, edges = library.xp.concatenate(passes, -1), self._memory.adopt(on_host)
        counts = counts.reshape((*self._axes.shape, counts.shape[-1]))
        if density:
            shares = library.converted(counts, "float64")
            with np.errstate(all="ignore"):
                shares = shares / shares.sum(-1)[..., None] / (edges[1:] - edges[:-1])
            return (shares if library.name == "numpy" else library.converted(shares, self._edge_dtype)), edges
        half = half_type([self._weight.node])
        return library.converted(counts, half) if half else counts, edges

    def _stand_ins(self, bins: Any) -> tuple[Any, Any]:
        """Arrays with the results' shapes and dtypes, and with a gradient if they will have one."""
        library = self._library
        library.leave_out("A histogram")
        edges = library.arange(bins + 1 if is_number(bins) else len(bins), self._memory)
        if is_number(bins):
            edges = library.converted(edges, self._edge_dtype)
        else:
            edges = library.converted(edges, dtype_of(bins if is_tensor(bins) else self._given_edges(bins, None)))
        weights = totals.total(library, self._axes, self._weight._replace(frame=self._axes.frame), is_mean=False)
        counts = library.converted(weights, self._weight.node.dtype.label)[..., None]
        return library.xp.broadcast_to(counts, (*self._axes.kept_shape, len(edges) - 1)).clone(), edges

    def edges(self, bins: Any, range: Sequence[float] | None) -> Array:
        """The edges on the host. For a number of bins they come from the array library, and so have its roundings."""
        if not is_number(bins):
            return self._given_edges(bins, range)
        count = whole_number(bins, "bins")
        if count < 1:
            raise ValueError(f"bins must be at least 1, not {count}.")
        ends = self.extremes() if range is None else checked_range(range)
        xp = self._library.xp
        with self._library.outside_transforms(()):
            sample = np.array(ends if range is None else [], self._edge_dtype)
            sample = xp.from_numpy(sample) if self._library.name == "torch" else sample
            edges = xp.histogram(sample, bins=count, range=None if range is None else ends)[1].tolist()
        if not np.isfinite(edges).all():
            raise ValueError(
                f"The range from {ends[0]:g} to {ends[1]:g} is too wide to divide in {self._edge_dtype}. "
                "Give histogram a narrower range, or the edges."
            )
        return np.array(edges, self._edge_dtype)

    def _given_edges(self, bins: Any, range: Sequence[float] | None) -> Array:
        if range is not None:
            raise ValueError("range goes with a number of bins. With their edges, leave it out.")
        if is_tensor(bins):
            edges = np.array(_numbers(bins, "bins"), dtype_of(bins).replace("bfloat16", "float32"))
        else:  # torch takes edges of the floats' own dtype, and NumPy compares in the wider of the two.
            edges = np.array(bins, self.dtype if self._library.name == "torch" and self.dtype != "int64" else None)
        if edges.ndim != 1 or len(edges) < 2 or edges.dtype.kind not in "iuf" or not (edges[:-1] <= edges[1:]).all():
            raise ValueError(f"bins must be a number, or a vector of two or more edges in rising order, not {edges!r}.")
        return edges

    def extremes(self) -> tuple[float, float]:
        """The least and the greatest value. With no values they are 0 and 1, as in NumPy and torch."""
        library, values = self._library, self._values._replace(frame=self._axes.frame)
        axes = all_pairs.axes_of("histogram", [values], None)
        if 0 in (axes.entries, *axes.frame.sizes):
            return 0.0, 1.0
        low, high = (
            _numbers(totals.extreme(library, axes, values, name).reshape(()), "range") for name in ("min", "max")
        )
        if low > high:
            return 0.0, 1.0
        if not (math.isfinite(low) and math.isfinite(high)):
            raise ValueError(f"The values run from {low} to {high}, which is not finite. Give histogram a range.")
        return low, high

    def requests(self, edges: Array) -> Iterator[tuple[reductions.Request, int]]:
        """The call of each pass over the pairs, with the number of its bins."""
        library, axes, is_root = self._library, self._axes, whole_matrix.is_root(self._values.node)
        whole = bin_edges.bins_between(edges, self.dtype, is_root)
        for start in range(0, len(whole.least), _MOST_BINS_IN_A_PASS):
            bins = bin_edges.part_of(whole, start, start + _MOST_BINS_IN_A_PASS)
            count, (spacing, *line) = len(bins.least), bins.estimate
            table = Formula(
                graph.table_input(0, self.dtype, 1).handle, (self._memory.adopt(bins.least[:, None]),), NO_FRAME
            )
            numbers = map(of_number, (count, bins.least[0].item(), bins.greatest, *line))
            operands = [self._values, self._weight, all_pairs.channels(library, axes), table, *numbers]
            settings = max(FEWEST_BINS, 1 << (count - 1).bit_length()), spacing, axes.keeps_batch
            yield all_pairs.request(library, whole_matrix.histogram, operands, *settings, factors=[1]), count


def checked_range(range: Sequence[float]) -> tuple[float, float]:
    given = np.asarray(range) if is_array_like(range) and not np.iterable(range) else range
    ends = [float(end) for end in given] if np.iterable(given) else []
    if len(ends) != 2 or not -math.inf < ends[0] <= ends[1] < math.inf:
        raise ValueError(f"range must be two finite numbers, the lower one first, not {range!r}.")
    return ends[0], ends[1]


def is_number(bins: Any) -> bool:
    """Whether `bins` is a number of bins, and not their edges."""
    if isinstance(bins, str):
        raise ValueError(f"bins must be a number or the edges. A rule such as {bins!r} would need the stored values.")
    return not isinstance(bins, Sequence) and getattr(bins, "ndim", int(is_array_like(bins))) == 0


def _numbers(array: Any, argument: str) -> Any:
    return all_pairs.on_host(array, f"all entries share a histogram's edges: give `{argument}` as plain numbers")


def _rounded(node: graph.Node, half: str) -> graph.Node:
    return apply(f"to_{half}", node)

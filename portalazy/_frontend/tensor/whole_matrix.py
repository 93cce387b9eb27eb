"""A lazy tensor's results over all of its pairs: histograms, quantiles, and reductions over both i and j."""

# The drivers return Any. Each method says what that is.
# mypy: warn-return-any=False

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, Literal

from portalazy._compiler.ir.half_types import half_type
from portalazy._frontend.advice import advice_over_all_pairs
from portalazy._frontend.evaluation import all_pairs, quantiles, reductions, totals
from portalazy._frontend.evaluation.all_pairs import Dims
from portalazy._frontend.evaluation.histograms import Binning, is_number
from portalazy._frontend.inputs import formula
from portalazy._frontend.inputs.array_types import Array
from portalazy._frontend.inputs.arrays import dtype_of_formula
from portalazy._frontend.inputs.options import checked, device_for, widened, write_out
from portalazy._frontend.tensor.masking import Masking
from portalazy._runtime.strategies.explain import Explanation

Interpolation = Literal["linear", "lower", "higher", "midpoint", "nearest"]


def one_of(axis: Any, dim: Any, default: int | None = None) -> Any:
    """What the user gave as either `axis` or `dim`. `default` is the default of `axis`."""
    if dim is None:
        return axis
    if axis not in (default, dim):
        raise ValueError(f"axis={axis} and dim={dim} are two names for one argument: give one.")
    return dim


class WholeMatrix(Masking, Generic[Array]):
    """Each result is what the array library gives on `dense()`, without the pairs that a mask leaves out.

    `dim`, or `axis`, counts in the shape of `dense()`. It must name both i and j, and by default names every axis.
    """

    backend: str | None = None  # What this tensor's reductions take for their option of that name.

    @contextmanager
    def _on_device(self, name: str, compares_passes: bool = True) -> Iterator[None]:
        """Select the device for the result `name`, which may compare the values that several passes compute."""
        library = self._library
        with device_for(checked({"backend": self.backend}, "backend"), self._formula.frame):
            values = all_pairs.ordered(library, name, self._formula)
            with all_pairs.rounding_alike(library, values) if compares_passes else nullcontext():
                yield

    def _reduce_whole(self, name: str, dim: Dims, given: Mapping[str, Any], weight: Any = None) -> Any:
        """Run "sum", "mean", "logsumexp", "min" or "max" over both i and j. `given` has its options."""
        given, library = {"backend": self.backend, **given}, self._library
        keepdim = given.pop("keepdim", False) | given.pop("keepdims", False)
        options = checked(given, name)
        if name not in ("sum", "mean", "logsumexp", "min", "max"):
            advice = advice_over_all_pairs(name, self.shape, len(self._formula.frame.batch))
            raise ValueError(f"{name} of a lazy tensor takes one axis, not dim={dim!r}.{advice}")
        if options.group is not None or not options.call or options.is_complex is not None:
            raise TypeError(f"{name} over both i and j takes no group, call or is_complex. Over one of them it does.")
        own = (self if options.ranges is None else self.masked(options.ranges))._formula
        operands = [own] if weight is None else [own, self._operand(weight)]
        axes = all_pairs.axes_of(name, operands, dim, keepdim)
        dtype = dtype_of_formula(library, own)
        is_widened = options.sums_in_float64 and name in ("sum", "mean", "logsumexp") and own.node.dtype.is_float
        if is_widened:
            operands[0] = formula.apply_to_one(widened, own, ())
        with device_for(options, axes.frame):
            if name == "logsumexp":
                result = totals.logsumexp(library, axes, operands)
            elif name in ("sum", "mean"):
                result = totals.total(library, axes, operands[0], name == "mean")
            else:
                values = all_pairs.ordered(library, name, own)
                with all_pairs.rounding_alike(library, values):
                    result = all_pairs.with_gradient(library, axes, values, totals.extreme(library, axes, values, name))
                result = result > 0 if dtype == "bool" else result
        if is_widened or (weight is None and half_type([own.node])):
            result = library.converted(result, dtype)
        return axes.final(result) if options.out is None else write_out(result.reshape(axes.shape), options.out)

    def _binning(self, weight: Any = None, dim: Dims = None) -> Binning:
        return Binning(self._library, self._formula, None if weight is None else self._operand(weight), dim)

    def histogram(
        self,
        bins: int | Sequence[float] | Array,
        range: Sequence[float] | None = None,
        weight: Any = None,
        density: bool = False,
        *,
        dim: Dims = None,
        axis: Dims = None,
    ) -> tuple[Array, Array]:
        """How many values fall in each bin, as exact int64 counts (..., bins), and the bins' edges.

        `bins` is the edges, or a number of equal bins over `range`, by default from the least value to the greatest.
        A bin holds its lower edge, and the last holds both. Other values, and NaN, are left out. With `weight`, a lazy
        tensor or a number, each bin has the sum of its pairs' weights, and is differentiable in them. `density` scales
        the result so that its integral is 1. With B batch axes, `dim=(B, B + 1)` gives a histogram for each entry.

        >>> import numpy as np
        >>> from portalazy.numpy import Vi, Vj
        >>> x = np.arange(4.0)[:, None]
        >>> counts, edges = (Vi(x) - Vj(x)).abs().histogram(3, range=(0, 3))
        >>> counts.tolist(), edges.tolist()
        ([4, 6, 6], [0.0, 1.0, 2.0, 3.0])
        """
        binning = self._binning(weight, one_of(axis, dim))
        with self._on_device("histogram", compares_passes=range is None and is_number(bins)):
            return binning.results(bins, range, density)

    def quantile(
        self,
        q: float | Sequence[float] | Array,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        interpolation: Interpolation = "linear",
        axis: Dims = None,
    ) -> Array:
        """The exact quantile `q`, from 0 to 1, of all values. For a vector `q`, its axis comes first in the result.

        Between two values it follows `interpolation`. It is NaN if any value is, or if there is none. Pairs with
        equal values share the gradient evenly. A quantile takes 4 passes over the pairs in float32, and 7 in float64.

        >>> import numpy as np
        >>> from portalazy.numpy import Vi, Vj
        >>> x = np.arange(4.0)[:, None]
        >>> (Vi(x) - Vj(x)).abs().quantile([0.25, 1]).tolist()
        [0.75, 3.0]
        """
        axes = all_pairs.axes_of("quantile", [self._formula], one_of(axis, dim), keepdim)
        with self._on_device("quantile"):
            return quantiles.quantile(self._library, self._formula, axes, q, interpolation)

    def median(self, dim: Dims = None, keepdim: bool = False, *, axis: Dims = None) -> Array:
        """The exact median: see `quantile`. Of two middle values, torch takes the lower, and NumPy their mean."""
        axes = all_pairs.axes_of("median", [self._formula], one_of(axis, dim), keepdim)
        with self._on_device("median"):
            return quantiles.median(self._library, self._formula, axes)

    def _explain_whole(
        self, name: str, dim: Dims, bins: Any, range: Sequence[float] | None, weight: Any
    ) -> Explanation:
        """`explain` for "histogram", or for the first pass of "quantile" or "median"."""
        if name == "histogram":
            binning = self._binning(weight, dim)
            requested, _ = next(binning.requests(binning.edges(bins, range)))
            return reductions.explanation_of(self._library, requested, "histogram over i and j")
        axes = all_pairs.axes_of(name, [self._formula], dim)
        requested = quantiles.Selection(self._library, name, self._formula, axes).first_pass()
        return reductions.explanation_of(self._library, requested, f"first pass of the {name} over i and j")

"""A lazy tensor's reductions, as its methods."""

# The driver returns Any. Each method says what that is.
# mypy: warn-return-any=False

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar, Unpack

from portalazy._compiler.functions import complex_dispatch, composites, products, statistics
from portalazy._compiler.ir import vector_ops
from portalazy._compiler.ir.graph import Node
from portalazy._frontend.evaluation import all_pairs, pair_lists, reductions
from portalazy._frontend.inputs import collective_checks, substitution
from portalazy._frontend.inputs.array_types import Array
from portalazy._frontend.inputs.library import library_named
from portalazy._frontend.inputs.options import (
    KeepingOptions,
    ReductionOptions,
    check_for_vector_axis,
    checked,
    device_for,
    widened,
    write_out,
)
from portalazy._frontend.inputs.placeholders import has_placeholders, placeholders_in, routine
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._frontend.signatures import AnyAxis, over_any_axis, over_points
from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor.vector_axis import VectorAxis
from portalazy._frontend.tensor.whole_matrix import WholeMatrix, one_of
from portalazy._runtime.strategies.explain import Explanation

_Lazy = TypeVar("_Lazy", bound=Symbolic)


def chosen_axis(axis: int | None, dim: int | None, default: int | None = None) -> int | None:
    """The axis that the user gave as either `axis` or `dim`. `default` is the default of `axis`."""
    if dim is None:
        return None if axis is None else whole_number(axis, "axis")
    return whole_number(one_of(axis, dim, default), "dim")


def _chosen_axes(axis: Any, dim: Any, default: int | None = None) -> int | tuple[int, ...] | None:
    """`chosen_axis`, for a reduction that also takes several axes."""
    if type(dim) is int and axis is default:  # The usual case, without another call.
        return dim
    if not (isinstance(axis, tuple | list) or isinstance(dim, tuple | list)):
        return chosen_axis(axis, dim, default)
    axes = tuple(one_of(axis, dim, default))
    return whole_number(axes[0], "dim") if len(axes) == 1 else axes


def with_arguments(lazies: Sequence[_Lazy], arguments: Sequence[Any]) -> list[_Lazy]:
    """The lazy tensors with a routine's arguments in place of their placeholders."""
    formulas = substitution.substitute(lazies[0]._library, [lazy._formula for lazy in lazies], arguments)
    return [lazies[0]._of(built) for built in formulas]


def _reduce_later(
    operands: Sequence["Reducing"],
    name: str,
    axis: int,
    count: int | None,
    arguments: Sequence[Any],
    options: dict[str, Any],
) -> Any:
    """What the Routine of a reduction runs, once it has its `arguments`. `axis` is 0 for i and 1 for j."""
    lazy, *weights = with_arguments(operands, arguments)
    axis += lazy.nbatchdims
    return lazy._reduce(name, axis, weights[0] if weights else None, count, **options)


def _max_and_shifted_sum(lazy: "Reducing", weight: Any, over_j: bool, options: dict[str, Any]) -> Any:
    """The state of a logsumexp: the maximum m, and beside it the sum of exp(x - m) * weight."""
    xp = lazy._library.xp
    largest = lazy._reduce("max", lazy.nbatchdims + over_j, **options)
    terms = (lazy - type(lazy)(xp.where(xp.isinf(largest), 0, largest), int(not over_j))).exp()
    terms = terms if weight is None else terms * weight
    total = terms._reduce("sum", terms.nbatchdims + over_j, **options)
    return xp.concatenate([xp.broadcast_to(largest, (*total.shape[:-1], largest.shape[-1])), total], -1)


def _weight_and_count(name: str, weight: Any, count: int | None, given: dict[str, Any]) -> tuple[Any, int | None]:
    """The weight and K of a reduction.

    PyKeOps also takes them as the options `other` and `opt_arg`, which this pops.
    """
    other, opt_arg = given.pop("other", None), given.pop("opt_arg", None)
    if (other is not None and weight is not None) or (opt_arg and count is not None):
        raise TypeError(f"{name} got its {'K' if opt_arg else 'weight'} twice: `other` is the weight, `opt_arg` K.")
    return weight if other is None else other, whole_number(opt_arg, "opt_arg") if opt_arg else count


class Reducing(WholeMatrix[Array], VectorAxis):
    """Each reduction takes `dim` or `axis`: with B batch axes, B reduces over i and B + 1 over j.

    The shapes below are for a reduction over j; over i, N takes the place of M. Vectors reduce entry by entry.
    `sum`, `mean`, `min`, `max` and `logsumexp` also take both, as `dim=(B, B + 1)`, and then `keepdim`.
    `options` are PyKeOps's: `ranges`, `out`, `backend`, `device_id`, `dtype_acc`, `call` and the rest.
    With `group`, a torch.distributed group, each rank has some rows and columns, and reduces over those of all.
    """

    def _reduce(self, name: str, axis: int | None, weight: Any = None, count: int | None = None, **options: Any) -> Any:
        """Run the named reduction over i or j. Without options or placeholders, it goes straight to the driver."""
        if options:
            with collective_checks.sharing_errors(options):
                return self._reduce_with(name, axis, weight, count, {"backend": self.backend, **options})
        operands = [self._formula] if weight is None else [self._formula, self._operand(weight)]
        if self.backend is not None or name == "max_sumshiftexp" or any(map(has_placeholders, operands)):
            return self._reduce_with(name, axis, weight, count, {"backend": self.backend})
        return reductions.reduce(self._library, name, operands, axis, count)

    def _reduce_with(self, name: str, axis: int | None, weight: Any, count: int | None, given: dict[str, Any]) -> Any:
        """`_reduce` with options, or with placeholders, for which it returns a Routine."""
        weight, count = _weight_and_count(name, weight, count, given)
        options = checked(given, name)
        operands = [self._with(self._formula), *([] if weight is None else [type(self)(weight)])]
        waiting = placeholders_in(*(operand._formula for operand in operands))
        over_j = reductions.is_over_j(name, [operand._formula for operand in operands], axis)
        if waiting or not options.call:
            return routine(self._library, partial(_reduce_later, operands, name, over_j, count), waiting, given)
        if name == "max_sumshiftexp":
            result = _max_and_shifted_sum(operands[0], weight, over_j, {**given, "out": None})
            return result if options.out is None else write_out(result, options.out)
        if options.is_complex not in (None, operands[-1].is_complex):
            view = complex_dispatch.view_as_complex if options.is_complex else complex_dispatch.view_as_real
            lazy, *weights = *operands[:-1], operands[-1]._map(view)
            return lazy._reduce_with(name, axis, weights[0] if weights else None, count, given)
        lazy, dtype = self._of(self._formula) if options.ranges is None else self.masked(options.ranges), None
        if options.sums_in_float64 and name in ("sum", "mean", "logsumexp", "sumsoftmaxweight"):
            dtype = (self if weight is None else operands[1] * self).dtype
            lazy, dtype = (lazy._map(widened), dtype) if "float" in dtype or "complex" in dtype else (lazy, None)
        with device_for(options, lazy._formula.frame):
            if options.group is None:
                result = lazy._reduce(name, lazy.nbatchdims + over_j, weight, count)
            else:
                formulas = [each._formula for each in (lazy, *operands[1:])]
                on_ring = library_named("torch").ring_evaluator(options.group)
                result = reductions.reduce(self._library, name, formulas, lazy.nbatchdims + over_j, count, on_ring)
        if dtype is not None:
            result = self._library.converted(result, dtype)
        return result if options.out is None else write_out(result, options.out)

    def _reduce_any_axis(
        self,
        name: str,
        axis: int | tuple[int, ...] | None,
        options: Mapping[str, Any],
        build: Callable[..., Node],
        *settings: str,
    ) -> Any:
        """Run the named reduction over i or j. Over the vector axis, return the lazy tensor of `build` in its place."""
        if isinstance(axis, tuple):
            return self._reduce_whole(name, axis, options)
        if not self._is_vector_axis(axis):
            return self._reduce(name, axis, **options)
        if options:
            with collective_checks.sharing_errors(options):
                check_for_vector_axis(options, name)
        return self._map(build, *settings)

    @over_any_axis
    def sum(self, axis: int | None = -1, dim: int | None = None, **options: Unpack[ReductionOptions]) -> Array:
        """The sum, as an array (..., M, D). Over the vector axis, -1, it is a lazy tensor."""
        if type(axis) is int and axis == -1 and dim is None and not options:
            return self._map(vector_ops.reduce)  # type: ignore[return-value]
        return self._reduce_any_axis("sum", _chosen_axes(axis, dim, -1), options, vector_ops.reduce)

    @over_any_axis
    def prod(self, axis: int | None = -1, dim: int | None = None, **options: Unpack[ReductionOptions]) -> Array:
        """The product, as an array (..., M, D), which overflows only if its value does. Over -1 it is a lazy tensor."""
        return self._reduce_any_axis("prod", _chosen_axes(axis, dim, -1), options, products.product)

    @over_any_axis
    def min(self, axis: int | None = -1, dim: int | None = None, **options: Unpack[ReductionOptions]) -> Array:
        """The minimum, as an array (..., M, D). Over the vector axis, -1, it is a lazy tensor."""
        return self._reduce_any_axis("min", _chosen_axes(axis, dim, -1), options, composites.extreme, "minimum")

    @over_any_axis
    def max(self, axis: int | None = -1, dim: int | None = None, **options: Unpack[ReductionOptions]) -> Array:
        """The maximum, as an array (..., M, D). Over the vector axis, -1, it is a lazy tensor."""
        return self._reduce_any_axis("max", _chosen_axes(axis, dim, -1), options, composites.extreme, "maximum")

    @over_any_axis
    def argmin(self, axis: int | None = -1, dim: int | None = None, **options: Unpack[ReductionOptions]) -> Array:
        """The first index of the minimum, as int64 (..., M, D). Over the vector axis, -1, it is a lazy tensor."""
        axis = chosen_axis(axis, dim, -1)
        return self._reduce_any_axis("argmin", axis, options, composites.extreme_position, "minimum")

    @over_any_axis
    def argmax(self, axis: int | None = -1, dim: int | None = None, **options: Unpack[ReductionOptions]) -> Array:
        """The first index of the maximum, as int64 (..., M, D). Over the vector axis, -1, it is a lazy tensor."""
        axis = chosen_axis(axis, dim, -1)
        return self._reduce_any_axis("argmax", axis, options, composites.extreme_position, "maximum")

    @over_points
    def min_argmin(
        self, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> tuple[Array, Array]:
        """`min` and `argmin` in one pass, each (..., M, D)."""
        return self._reduce("min_argmin", chosen_axis(axis, dim), **options)

    @over_points
    def max_argmax(
        self, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> tuple[Array, Array]:
        """`max` and `argmax` in one pass, each (..., M, D)."""
        return self._reduce("max_argmax", chosen_axis(axis, dim), **options)

    @over_points
    def Kmin(
        self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """The K smallest values in order, (..., M, K), or (..., M, K, D) for vectors. NaN comes last."""
        return self._reduce("Kmin", chosen_axis(axis, dim), count=whole_number(K, "K"), **options)

    @over_points
    def argKmin(
        self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """The int64 indices of `Kmin`. Ties go to the lowest."""
        return self._reduce("argKmin", chosen_axis(axis, dim), count=whole_number(K, "K"), **options)

    @over_points
    def Kmin_argKmin(
        self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> tuple[Array, Array]:
        """`Kmin` and `argKmin` in one pass."""
        return self._reduce("Kmin_argKmin", chosen_axis(axis, dim), count=whole_number(K, "K"), **options)

    @over_points
    def Kmax(
        self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """The K largest values in order, shaped as for `Kmin`. NaN comes first, as in `torch.topk`."""
        return self._reduce("Kmax", chosen_axis(axis, dim), count=whole_number(K, "K"), **options)

    @over_points
    def argKmax(
        self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """The int64 indices of `Kmax`. Ties go to the lowest."""
        return self._reduce("argKmax", chosen_axis(axis, dim), count=whole_number(K, "K"), **options)

    @over_points
    def Kmax_argKmax(
        self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> tuple[Array, Array]:
        """`Kmax` and `argKmax` in one pass."""
        return self._reduce("Kmax_argKmax", chosen_axis(axis, dim), count=whole_number(K, "K"), **options)

    @over_any_axis
    def mean(self, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]) -> Array:
        """The mean of the kept pairs, (..., M, D); 0 if a mask keeps none. Over the vector axis it is lazy."""
        return self._reduce_any_axis("mean", _chosen_axes(axis, dim), options, statistics.mean)

    @over_points
    def logsumexp(
        self, axis: AnyAxis = None, dim: AnyAxis = None, weight: Any = None, **options: Unpack[KeepingOptions]
    ) -> Array:
        """`log(sum(exp(x) * weight))` without overflow, (..., M, D). The weight broadcasts with `x`."""
        axes = _chosen_axes(axis, dim)
        if isinstance(axes, tuple):
            return self._reduce_whole("logsumexp", axes, options, weight)
        return self._reduce("logsumexp", axes, weight, **options)

    @over_points
    def sumsoftmaxweight(
        self, weight: Any, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """`sum(softmax(x) * weight)`, as in attention, (..., M, D). The weight broadcasts with `x`."""
        return self._reduce("sumsoftmaxweight", chosen_axis(axis, dim), weight, **options)

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("A lazy tensor cannot be called, but its reduction can: K.sum(dim=1, call=False)().")

    def explain(
        self,
        reduction: str = "sum",
        axis: AnyAxis = None,
        dim: AnyAxis = None,
        *,
        K: int | None = None,
        weight: Any = None,
        bins: Any = 100,
        range: Sequence[float] | None = None,
    ) -> Explanation:
        """How the named reduction would run, by default over j, and whether it would skip pairs.

        The reduction does not run. But a call that is large enough to skip pairs may sort its points and compile its
        kernel, to count what some of its rows compute. Any other compiles and launches nothing.

        `reduction` may also be "nonzero", "to_sparse", "quantile", "median", or "histogram" with `bins` and `range`.
        """
        if reduction in ("histogram", "quantile", "median"):
            return self._explain_whole(reduction, _chosen_axes(axis, dim), bins, range, weight)
        if reduction in ("nonzero", "to_sparse"):
            return pair_lists.explanation(self._library, self._formula, reduction)
        operands = [self._formula] if weight is None else [self._formula, self._operand(weight)]
        axes = _chosen_axes(axis, dim)
        if isinstance(axes, tuple):
            all_pairs.axes_of(reduction, operands, axes)
        axis = axes if isinstance(axes, int) else self.nbatchdims + 1  # Over both axes, the kernel runs over j.
        count = None if K is None else whole_number(K, "K")
        return reductions.explanation(self._library, reduction, operands, axis, count)

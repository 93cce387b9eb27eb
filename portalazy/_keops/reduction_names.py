"""PyKeOps's other names for the reductions: those that `Genred` takes, and the `*_reduction` methods."""

# The driver returns Any. Each method says what that is.
# mypy: warn-return-any=False

from typing import Any, Unpack

from portalazy._frontend.inputs.array_types import Array
from portalazy._frontend.inputs.options import NamedReductionOptions, ReductionOptions
from portalazy._frontend.signatures import listing_options, over_points
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor
from portalazy._frontend.tensor.reducing import chosen_axis

# PyKeOps's names for the reductions, in `reduction` and `Genred`.
REDUCTION_NAMES = {
    "Sum": "sum",
    "LogSumExp": "logsumexp",
    "LogSumExpWeight": "logsumexp",
    "SumSoftMaxWeight": "sumsoftmaxweight",
    "SoftMax": "sumsoftmaxweight",
    "Min": "min",
    "ArgMin": "argmin",
    "Min_ArgMin": "min_argmin",
    "MinArgMin": "min_argmin",
    "Max": "max",
    "ArgMax": "argmax",
    "Max_ArgMax": "max_argmax",
    "MaxArgMax": "max_argmax",
    "KMin": "Kmin",
    "ArgKMin": "argKmin",
    "KMin_ArgKMin": "Kmin_argKmin",
    "KMinArgKMin": "Kmin_argKmin",
    "Max_SumShiftExp": "max_sumshiftexp",
    "Max_SumShiftExpWeight": "max_sumshiftexp",
}


class KeopsLazyTensor(GenericLazyTensor[Array]):
    """The core's lazy tensor with these methods added. Both libraries' lazy tensors inherit from it."""

    @over_points
    def sum_reduction(
        self, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """`sum`, over i or j alone."""
        return self._reduce("sum", chosen_axis(axis, dim), **options)

    @over_points
    def min_reduction(
        self, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """`min`, over i or j alone."""
        return self._reduce("min", chosen_axis(axis, dim), **options)

    @over_points
    def argmin_reduction(
        self, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """`argmin`, over i or j alone."""
        return self._reduce("argmin", chosen_axis(axis, dim), **options)

    @over_points
    def max_reduction(
        self, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """`max`, over i or j alone."""
        return self._reduce("max", chosen_axis(axis, dim), **options)

    @over_points
    def argmax_reduction(
        self, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """`argmax`, over i or j alone."""
        return self._reduce("argmax", chosen_axis(axis, dim), **options)

    @over_points
    def min_argmin_reduction(
        self, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> tuple[Array, Array]:
        """`min_argmin`."""
        return self.min_argmin(axis, dim, **options)

    @over_points
    def max_argmax_reduction(
        self, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> tuple[Array, Array]:
        """`max_argmax`."""
        return self.max_argmax(axis, dim, **options)

    @over_points
    def Kmin_reduction(
        self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """`Kmin`."""
        return self.Kmin(K, axis, dim, **options)

    @over_points
    def argKmin_reduction(
        self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """`argKmin`."""
        return self.argKmin(K, axis, dim, **options)

    @over_points
    def Kmin_argKmin_reduction(
        self, K: int, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> tuple[Array, Array]:
        """`Kmin_argKmin`."""
        return self.Kmin_argKmin(K, axis, dim, **options)

    @over_points
    def logsumexp_reduction(
        self, axis: int | None = None, dim: int | None = None, weight: Any = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """`logsumexp`."""
        return self.logsumexp(axis, dim, weight, **options)

    @over_points
    def sumsoftmaxweight_reduction(
        self, weight: Any, axis: int | None = None, dim: int | None = None, **options: Unpack[ReductionOptions]
    ) -> Array:
        """`sumsoftmaxweight`."""
        return self.sumsoftmaxweight(weight, axis, dim, **options)

    @listing_options
    def reduction(
        self,
        reduction_op: str,
        other: Any = None,
        opt_arg: int | None = None,
        axis: int | None = None,
        dim: int | None = None,
        call: bool = True,
        is_complex: bool | None = None,
        **options: Unpack[NamedReductionOptions],
    ) -> Any:
        """A reduction by its name in `Genred`, such as "Sum" or "ArgKMin". `other` is its weight, `opt_arg` its K."""
        if reduction_op not in REDUCTION_NAMES:
            raise ValueError(f"Unknown reduction {reduction_op!r}. The reductions are: {', '.join(REDUCTION_NAMES)}.")
        given: dict[str, Any] = {**options, "opt_arg": opt_arg, "call": call, "is_complex": is_complex}
        return self._reduce(REDUCTION_NAMES[reduction_op], chosen_axis(axis, dim), other, **given)

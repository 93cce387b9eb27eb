"""PyKeOps's other names for the reductions: those that `Genred` takes, and the `*_reduction` methods."""

from collections.abc import Callable
from typing import Any

from portalazy._frontend.inputs.array_types import Array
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


def _alias(name: str) -> Callable[..., Any]:
    def method(self: GenericLazyTensor, *arguments: Any, **options: Any) -> Any:
        return getattr(self, name)(*arguments, **options)

    method.__doc__ = f"`{name}`."
    return method


def _over_points(name: str) -> Callable[..., Any]:
    def method(self: GenericLazyTensor, axis: int | None = None, dim: int | None = None, **options: Any) -> Any:
        return self._reduce(name, chosen_axis(axis, dim), **options)

    method.__doc__ = f"`{name}`, over i or j alone."
    return method


class KeopsLazyTensor(GenericLazyTensor[Array]):
    """The core's lazy tensor with these methods added. Both libraries' lazy tensors inherit from it."""

    sum_reduction = _over_points("sum")
    min_reduction, argmin_reduction = _over_points("min"), _over_points("argmin")
    max_reduction, argmax_reduction = _over_points("max"), _over_points("argmax")
    min_argmin_reduction, max_argmax_reduction = _alias("min_argmin"), _alias("max_argmax")
    Kmin_reduction, argKmin_reduction = _alias("Kmin"), _alias("argKmin")
    Kmin_argKmin_reduction = _alias("Kmin_argKmin")
    logsumexp_reduction, sumsoftmaxweight_reduction = _alias("logsumexp"), _alias("sumsoftmaxweight")

    def reduction(
        self,
        reduction_op: str,
        other: Any = None,
        opt_arg: int | None = None,
        axis: int | None = None,
        dim: int | None = None,
        call: bool = True,
        is_complex: bool | None = None,
        **options: Any,
    ) -> Any:
        """A reduction by its name in `Genred`, such as "Sum" or "ArgKMin". `other` is its weight, `opt_arg` its K."""
        if reduction_op not in REDUCTION_NAMES:
            raise ValueError(f"Unknown reduction {reduction_op!r}. The reductions are: {', '.join(REDUCTION_NAMES)}.")
        options |= {"opt_arg": opt_arg, "call": call, "is_complex": is_complex}
        return self._reduce(REDUCTION_NAMES[reduction_op], chosen_axis(axis, dim), other, **options)

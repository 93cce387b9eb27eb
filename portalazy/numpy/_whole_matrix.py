"""NumPy's histograms and quantiles of a lazy tensor, and its reductions, which by default run over every axis."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.numpy._functions import as_lazy, implements


def _reduction(name: str) -> Callable[..., Any]:
    def handler(a: Lazy, axis: Any = None, *, out: Any = None, keepdims: bool = False) -> Any:
        axis = axis[0] if isinstance(axis, Sequence) and len(axis) == 1 else axis
        if axis is None or isinstance(axis, Sequence):
            return a._reduce_whole(name, axis, {"keepdim": keepdims, "out": out})
        result = getattr(a, name)(axis, **({} if out is None else {"out": out}))
        return result[(slice(None),) * axis + (None,)] if keepdims and not isinstance(result, Lazy) else result

    return handler


for _name in ("sum", "mean", "prod", "min", "max"):
    implements(getattr(np, _name))(_reduction(_name))
implements(np.amin)(_reduction("min"))
implements(np.amax)(_reduction("max"))


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    is_number = np.ndim(bins) == 0  # NumPy ignores a range beside edges.
    return as_lazy(a, weights).histogram(bins, range if is_number else None, weights, bool(density))


@implements(np.quantile)
def quantile(a: Lazy, q: Any, axis: Any = None, *, method: Any = "linear", keepdims: bool = False) -> Any:
    return a.quantile(q, axis, keepdims, interpolation=method)


@implements(np.percentile)
def percentile(a: Lazy, q: Any, axis: Any = None, *, method: Any = "linear", keepdims: bool = False) -> Any:
    if not np.all(np.greater_equal(q, 0) & np.less_equal(q, 100)):
        raise ValueError(f"A percentile must be from 0 to 100, not {q!r}.")
    return a.quantile(np.true_divide(q, 100), axis, keepdims, interpolation=method)


@implements(np.median)
def median(a: Lazy, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.median(axis, keepdims)

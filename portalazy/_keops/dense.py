"""The dense kernel matrices that PyKeOps's `utils` modules offer for checking results, on NumPy or torch."""

from collections.abc import Callable, Mapping
from typing import Any

from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._frontend.inputs.foreign import to_numpy

# Each is a function of the array module and of t = |x - y|^2 / s^2.
_PROFILES: dict[str, Callable[[Any, Any], Any]] = {
    "gaussian": lambda xp, t: xp.exp(-t),
    "laplacian": lambda xp, t: xp.exp(-xp.sqrt(t)),
    "cauchy": lambda xp, t: 1 / (1 + t),
    "inverse_multiquadric": lambda xp, t: (1 + t) ** -0.5,
}


def as_dense(array: Any) -> Any:
    """A tensor as it is, and anything else as NumPy's array."""
    return array if is_tensor(array) else to_numpy(array, "Expected an array")


def squared_distances(x: Any, y: Any) -> Any:
    """From (M, D) and (N, D), the (M, N) squared distances. They come from differences, so none is negative."""
    x, y = as_dense(x), as_dense(y)
    return sum((x[:, k, None] - y[None, :, k]) ** 2 for k in range(x.shape[1]))


squared_distances.__module__ = "portalazy.numpy.utils"  # For pickle: of its public modules, this one needs no torch.


def chosen(functions: Mapping[str, Callable[..., Any]], kernel: str) -> Callable[..., Any]:
    if kernel not in functions:
        raise ValueError(f"kernel must be one of {', '.join(functions)}, not {kernel!r}.")
    return functions[kernel]


def kernel_matrix(xp: Any, x: Any, y: Any, s: Any, kernel: str) -> Any:
    return chosen(_PROFILES, kernel)(xp, squared_distances(x, y) / s**2)

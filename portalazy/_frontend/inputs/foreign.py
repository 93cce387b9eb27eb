"""Arrays of other libraries, such as a DataFrame or a JAX array.

`portalazy.numpy` converts them with `np.asarray`. Where that cannot be done, the error names the conversion to write.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter, methodcaller
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

_Step = Callable[[NDArray[Any]], NDArray[Any]]

_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__", "__cuda_array_interface__", "__dlpack__")
_NO_MIXING = "One formula cannot mix NumPy and torch: convert it with"
# What to write, by the package that defines the array's class or a base class of it.
_TO_NUMPY = {
    "torch": f"{_NO_MIXING} x.detach().cpu().numpy(), or use portalazy.torch.",
    "cupy": "Copy it to the host with x.get(), or keep it on its GPU with portalazy.torch and torch.from_dlpack(x).",
    "jax": "Under jax.jit, grad or vmap it has no values: call portalazy outside them, or through jax.pure_callback.",
    "tensorflow": "In a tf.function it has no values: call portalazy outside it, or through tf.numpy_function.",
}
_TO_TORCH = {
    "numpy": f"{_NO_MIXING} torch.from_numpy(x), or use portalazy.numpy.",
    **dict.fromkeys(("pandas", "polars", "xarray"), "Convert it with torch.tensor(x.to_numpy())."),
    "tensorflow": "Convert it with torch.tensor(x.numpy()).",
}


class HasArrays(Protocol):
    """A front end: its `Library`, or the like."""

    name: str
    array_type: type


def _packages(data: Any) -> list[str]:
    return [kind.__module__.partition(".")[0] for kind in type(data).__mro__]


def is_array_like(data: Any) -> bool:
    """Whether this is a sequence or a dense array of any library, whatever it holds. Nothing lazy is."""
    if isinstance(data, str | bytes) or "portalazy" in _packages(data) or hasattr(type(data), "tocsr"):
        return False
    if isinstance(data, Sequence) or any(hasattr(type(data), name) for name in _PROTOCOLS):
        return True
    try:
        memoryview(data).release()
    except TypeError:
        return hasattr(data, "__array_interface__")  # Often an attribute of the instance.
    return True


def _advice(data: Any, target: str) -> str:
    """How to make an array of the library `target` from `data`, as a sentence. Empty if it is no array."""
    if hasattr(type(data), "tocsr"):
        return "A sparse matrix goes in Vij(A) or K.masked(A). For a dense one, write A.toarray()."
    if not is_array_like(data):
        return ""
    known = _TO_NUMPY if target == "numpy" else _TO_TORCH
    if advice := next((known[package] for package in _packages(data) if package in known), None):
        return advice
    if target == "numpy":
        if hasattr(type(data), "__cuda_array_interface__"):
            return "Copy it to the host, or keep it on its GPU with portalazy.torch and torch.as_tensor(x)."
        return "Convert it with np.from_dlpack(x)." if hasattr(type(data), "__dlpack__") else ""
    if hasattr(type(data), "__dlpack__"):
        return "Convert it with torch.from_dlpack(x)."
    if hasattr(type(data), "__cuda_array_interface__"):
        return "Convert it with torch.as_tensor(x)."
    return f"Convert it with torch.tensor({'x' if isinstance(data, list | tuple) else 'np.asarray(x)'})."


def _refusal(data: Any, requirement: str, target: str, cause: str = "") -> TypeError:
    package, name = _packages(data)[0], type(data).__name__
    found = name if package in ("builtins", "portalazy") else f"{package}.{name}"
    return TypeError(f"{requirement.format(target)}, not {found}. {cause}{_advice(data, target)}".strip())


def to_numpy(data: Any, requirement: str) -> NDArray[Any]:
    """`np.asarray(data)`, which must hold numbers. For `requirement`, see `accepted`.

    A torch tensor is refused although NumPy might take it: it is a sign that the wrong front end was imported.
    """
    if "torch" in _packages(data) or not (is_array_like(data) or isinstance(data, int | float | complex)):
        raise _refusal(data, requirement, "numpy")
    try:
        array = np.asarray(data)
        if array.dtype == object and array.ndim:  # As for a table with columns of booleans and of floats.
            array = np.array(array.tolist()).reshape(array.shape)
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise _refusal(data, requirement, "numpy", f"np.asarray fails on it: {cause}. ") from error
    if array.dtype.kind in "biufc" or array.dtype.name == "bfloat16":
        return array
    if array.dtype == object and not array.ndim:
        raise _refusal(data, requirement, "numpy")
    is_table = not {"pandas", "polars", "pyarrow"}.isdisjoint(_packages(data))
    raise TypeError(
        f"{requirement.format('numpy')}, and this {type(data).__name__} holds values that are not numbers: np.asarray "
        f"gives the dtype {array.dtype}.{' Select its numeric columns, and fill or drop missing values.' * is_table}"
    )


def accepted(library: HasArrays, data: Any, requirement: str) -> Any:
    """`data` as an array of the library, for use at once. A formula that keeps it calls `reading.following`.

    `requirement` begins the error message, with `{}` for the library's name, as in "x0 must be a {} array".
    """
    if isinstance(data, library.array_type):
        return data
    if library.name == "numpy":
        return to_numpy(data, requirement)
    raise _refusal(data, requirement, library.name)


class Foreign:
    """A foreign array that a formula or a pattern keeps, or a view of one.

    Each reduction converts it again. `np.asarray` may copy, and a DataFrame may replace its memory when it is edited,
    so the first conversion would show some edits and miss others.
    """

    def __init__(self, data: Any, converted: NDArray[Any]) -> None:
        self.data, self._form = data, (converted.shape, converted.dtype)
        self._steps: tuple[_Step, ...] = ()
        self.shape, self.ndim = converted.shape, converted.ndim
        self.dtype, self.strides = converted.dtype, converted.strides

    def read(self) -> NDArray[Any]:
        array = to_numpy(self.data, "A formula's array must stay a {} array or the like")
        if (array.shape, array.dtype) != self._form:
            raise ValueError(
                f"A {type(self.data).__name__} held {self._form[1]} of shape {self._form[0]} when its formula or "
                f"pattern was built, and now holds {array.dtype} of shape {array.shape}. Build that again."
            )
        for step in self._steps:
            array = step(array)
        return array

    def _then(self, step: _Step) -> Foreign:
        other = Foreign(self.data, step(self.read()))
        other._steps, other._form = (*self._steps, step), self._form
        return other

    def __getitem__(self, key: Any) -> Foreign:
        return self._then(itemgetter(key))

    def view(self, dtype: Any) -> Foreign:
        return self._then(methodcaller("view", dtype))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.read(), dtype) if copy else np.asarray(self.read(), dtype)

    def __reduce__(self) -> Any:
        return self.read().__reduce__()  # A pickle then opens without the other library.


def kept(data: Any, converted: NDArray[Any]) -> NDArray[Any] | Foreign:
    """What to hold for `data`, given its conversion. Lists are values, like numbers, and are not read again."""
    return converted if data is converted or isinstance(data, list | tuple | range) else Foreign(data, converted)

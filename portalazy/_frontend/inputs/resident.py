"""Arrays that stay on the device between calls."""

from typing import TypeVar

import numpy as np

from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._frontend.inputs.foreign import is_array_like, to_numpy
from portalazy._frontend.inputs.library import library_of

_Array = TypeVar("_Array")


def resident(array: _Array) -> _Array:
    """A snapshot of a NumPy array or a torch tensor, which stays on each device that reads it.

    It is an ordinary array of the same type, and its views stay on the device too. Later edits of `array` do not reach
    it, and gradients flow back to `array`. The device's memory is freed once it and its views are gone. A call
    hashes the snapshot in place of copying it, so an edit of the snapshot itself is seen. NumPy's is read-only.
    Anything else that `np.asarray` takes gives NumPy's.

    >>> import numpy as np
    >>> from portalazy.numpy import Vi, Vj
    >>> x = resident(np.array([[1.0], [2.0]]))
    >>> [(Vi(x) * Vj(x) * step).sum(dim=1).ravel().tolist() for step in (1, 2)]  # One copy to the device.
    [[3.0, 6.0], [6.0, 12.0]]
    """
    if not (is_tensor(array) or isinstance(array, np.ndarray)) and is_array_like(array):
        return resident(to_numpy(array, "resident takes a dense array"))  # type: ignore[return-value]
    is_dense_tensor = is_tensor(array) and str(getattr(array, "layout", None)) == "torch.strided"
    if not is_dense_tensor and (not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray)):
        raise TypeError(
            f"resident takes a dense NumPy array or torch tensor, and this {type(array).__name__} is none. Call it on "
            "an array before that goes into a lazy tensor; for a sparse matrix, on the values of its edges."
        )
    snapshot: _Array = library_of(array).resident(array)
    return snapshot

"""`nonzero` and `to_sparse`, in the forms that NumPy and SciPy have."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor import pair_lists

if TYPE_CHECKING:
    from scipy.sparse import coo_array, csr_array  # type: ignore[import-untyped, unused-ignore]


class PairLists(Symbolic):
    def nonzero(self) -> tuple[NDArray[np.int64], ...]:
        """The indices at which `dense()` is true or not zero, in row-major order: an array for each axis of `shape`.

        It skips pairs as a reduction does, and its memory is proportional to the result.

        >>> from portalazy.numpy import Vi, Vj
        >>> x = np.array([[0.0], [1.0], [5.0]])
        >>> [axis.tolist() for axis in (Vi(x).sqdist(Vj(x)) < 2).nonzero()]
        [[0, 0, 1, 1, 2], [0, 1, 0, 1, 2]]
        """
        return tuple(pair_lists.nonzero(self))

    def to_sparse(self) -> "csr_array | coo_array":
        """The pairs that the mask keeps, or without a mask the nonzeros, as SciPy's `csr_array` with sorted indices.

        With batch axes or a vector it is a `coo_array` of the shape `shape`, which needs SciPy 1.15.

        >>> from portalazy.numpy import Vi, Vj
        >>> D_ij = Vi(np.array([[0.0], [1.0]])).sqdist(Vj(np.array([[1.0], [5.0]])))
        >>> D_ij.masked(D_ij < 2).to_sparse().data.tolist()
        [1.0, 0.0]
        """
        from scipy.sparse import coo_array, csr_array

        shape, (indices, values) = self.shape, pair_lists.entries(self)
        if values.dtype == np.float16:  # SciPy has no such matrices.
            values = values.astype(np.float32)
        if len(shape) > 2:
            if (width := self.ndim) > 1:
                indices = (*indices.repeat(width, 1), np.tile(np.arange(width), len(values)))
            return coo_array((values.ravel(), tuple(indices)), shape)
        rows, columns = indices
        kind = np.int32 if max(*shape, len(values)) < 2**31 else np.int64  # Parts of SciPy take only int32.
        starts = np.searchsorted(rows, np.arange(shape[0] + 1))
        return csr_array((values.ravel(), columns.astype(kind), starts.astype(kind)), shape)

"""A lazy tensor's operations along its vector axis. Their results are lazy too."""

import math
from collections.abc import Sequence
from typing import Any, Self, TypeVar, overload

import numpy as np

from portalazy._compiler.functions import composites, products, soft_dtw, splines, statistics, tensor_products
from portalazy._compiler.ir import vector_ops
from portalazy._frontend.inputs.scalars import plain_number, whole_number
from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor import lookup
from portalazy._frontend.tensor.derivatives import Calculus
from portalazy._frontend.tensor.elementwise import binary, configured, unary

_Lazy = TypeVar("_Lazy", bound=Symbolic)


def _whole_numbers(values: Any, name: str) -> tuple[int, ...]:
    return tuple(whole_number(value, f"Each of {name}") for value in (values if np.iterable(values) else [values]))


class VectorAxis(Calculus):
    sqnorm2 = unary(composites.sqnorm, "The squared Euclidean norm.")
    norm2 = unary(composites.norm, "The Euclidean norm. Its derivative at 0 is 0.")
    normalize = unary(composites.normalize, "`x / |x|`, and 0 for the zero vector.")
    weightedsqnorm = binary(
        composites.weighted_sqnorm, "`x' S x`, where `other` holds S as 1 value, a diagonal of D, or D * D values."
    )
    matvecmult = binary(composites.matvecmult, "A flat row-major (A, B) matrix times a vector of B, giving A values.")
    vecmatmult = binary(composites.vecmatmult, "A vector of A times a flat row-major (A, B) matrix, giving B values.")
    tensorprod = binary(composites.tensorprod, "The outer product of vectors of A and B, as A * B row-major values.")
    difference_matrix = binary(composites.outer_difference, "`x[a] - other[b]`, as A * B row-major values.")
    concat = binary(vector_ops.concat, "The two vectors, end to end.")

    def _is_vector_axis(self, axis: int | None) -> bool:
        return axis == -1 or axis == len(self._formula.frame.batch) + 2

    def _require_vector_axis(self, axis: int, name: str) -> None:
        if not self._is_vector_axis(axis):
            raise ValueError(f"{name} works on the vector axis, dim=-1, and not on dim={axis!r} of {self._shape}.")

    def _require_unambiguous_vector_axis(self, axis: Any, name: str) -> None:
        """As `_require_vector_axis`, for a function of NumPy or torch, in which -1 is j for a scalar formula."""
        axis = axis[0] if isinstance(axis, tuple | list) and len(axis) == 1 else axis
        self._require_vector_axis(axis, name)
        if axis == -1 and self.ndim == 1 and self.nj not in (None, 1):
            raise ValueError(
                f"{name} works on the vector axis, and on a scalar formula of shape {self.shape}, -1 could mean j. "
                f"For its vector axis of length 1, name the axis {self.dim() - 1}."
            )

    def _norm_of_order(self, order: Any) -> Self:
        order = 2 if order in (None, "fro") else order
        if order in (0, 1, 2, math.inf, -math.inf):
            return self._map(statistics.fixed_norm, order)
        if isinstance(order, str) or not order > 0:
            raise ValueError(f"The order of a lazy tensor's norm must be at least 0, or -inf, not {order!r}.")
        return self._combine(statistics.power_norm, self, float(order))

    def cumsum(self, axis: int | None = -1, dim: int | None = None) -> Self:
        """The running sums of the vector's entries. `axis`, or `dim`, must be the vector axis."""
        self._require_unambiguous_vector_axis(axis if dim is None else dim, "cumsum")
        return self._map(products.cumsum)

    def cumprod(self, axis: int | None = -1, dim: int | None = None) -> Self:
        """The running products of the vector's entries. `axis`, or `dim`, must be the vector axis."""
        self._require_unambiguous_vector_axis(axis if dim is None else dim, "cumprod")
        return self._map(products.cumprod)

    def cross(self, other: Any, dim: int = -1) -> Self:
        """The cross product of two vectors of length 3. `dim` must be the vector axis."""
        result = self._combine(products.cross, self, other)
        result._require_vector_axis(dim, "cross")
        return result

    def norm(self, dim: int = -1) -> Self:
        """The Euclidean norm. `dim` must be the vector axis."""
        self._require_vector_axis(dim, "norm")
        return self._map(composites.norm)

    def sqdist(self, other: Any) -> Self:
        """The squared Euclidean distance, computed from the differences."""
        return self._combine(composites.sqdist, self, other)

    def weightedsqdist(self, g: Any, s: Any) -> Self:
        """`(x - g).weightedsqnorm(s)`."""
        return self._combine(composites.weighted_sqdist, self, g, s)

    def keops_tensordot(self, other: Any, dimfa: Any, dimfb: Any, contfa: Any, contfb: Any, *args: Any) -> Self:
        """The vectors as row-major tensors of shapes `dimfa` and `dimfb`, summed over the axes `contfa` and `contfb`.

        The result is flat, and has the axes that are left of the first, then those of the second. One more argument
        moves axis k of that to the place `args[0][k]`.
        """
        if len(args) > 1:
            raise TypeError(f"keops_tensordot takes at most one permutation after contfb, not {len(args)}.")
        named = zip((dimfa, dimfb, contfa, contfb, *args), ("dimfa", "dimfb", "contfa", "contfb", "args"), strict=False)
        settings = tuple(_whole_numbers(values, name) for values, name in named)
        return self._combine(configured(tensor_products.tensordot, *settings), self, other)

    def keops_kron(self, other: Any, dimfself: Any, dimfother: Any) -> Self:
        """NumPy's `kron` of the vectors as row-major tensors of shapes `dimfself` and `dimfother`, flattened."""
        shapes = _whole_numbers(dimfself, "dimfself"), _whole_numbers(dimfother, "dimfother")
        return self._combine(configured(tensor_products.kron, *shapes), self, other)

    def bspline(self, x: Any, k: int = 0) -> Self:
        """With D rising knots, the D - k - 1 B-splines of degree `k` at the scalar `x`. At the last knot all are 0."""
        return self._combine(configured(splines.bspline, whole_number(k, "k")), self, x)

    def softdtw_sqdist(self, other: Any, gamma: Any) -> Self:
        """Soft dynamic time warping between two series of scalars, with squared differences and smoothing `gamma`."""
        number = plain_number(gamma)
        if number is not None and not number > 0:
            raise ValueError(f"gamma must be positive, not {gamma}. A small one comes close to plain time warping.")
        return self._combine(soft_dtw.soft_dtw, self, other, gamma)

    def one_hot(self, D: int) -> Self:
        """D values, of which the one at `round(x)` is 1. A label outside [0, D) gives all zeros."""
        return self._map(composites.one_hot, whole_number(D, "D"))

    def elem(self, i: int) -> Self:
        """Entry `i` of the vector. A negative index counts from the end."""
        index = whole_number(i, "An index into the vector axis")
        if not -self.ndim <= index < self.ndim:
            raise IndexError(f"Index {index} is outside a vector of length {self.ndim}.")
        return self.extract(index % self.ndim, 1)

    def extract(self, i: int, d: int) -> Self:
        """`d` entries of the vector, from entry `i` on."""
        return self._map(composites.section, whole_number(i, "i"), whole_number(d, "d"))._as_slice()

    def elemT(self, n: int, m: int) -> Self:
        """A vector of `n` zeros, with this scalar as entry `m`: the adjoint of `elem`."""
        if self.ndim != 1:
            raise ValueError(f"elemT places a scalar, not a vector of length {self.ndim}. For a vector, use extractT.")
        return self.extractT(m, n)

    def extractT(self, i: int, d: int) -> Self:
        """A vector of `d` zeros, with this one in it from entry `i` on: the adjoint of `extract`."""
        return self._map(composites.padded, whole_number(i, "The position"), whole_number(d, "The length"))

    def sumT(self, d: int) -> Self:
        """This scalar, `d` times: the adjoint of `sum(-1)`."""
        return self._map(composites.repeated, whole_number(d, "d"))

    def _as_slice(self) -> Self:
        self._is_slice = True
        return self

    def __getitem__(self, key: Any) -> Self:
        """`K[k]`, `K[a:b]`, `K[..., k]` and `K[:, :, k]` all index the vector axis. `k` may be lazy."""
        if isinstance(key, tuple):
            whole_axes = [part for part in key[:-1] if isinstance(part, slice) and part == slice(None)]
            if not (len(key) == 2 and key[0] is Ellipsis) and not len(whole_axes) == len(key) - 1 == self.dim() - 1:
                raise IndexError(
                    f"A lazy tensor of shape {self._shape} is indexed along its vector axis, as K[k] or K[..., a:b], "
                    "or by rows and columns, as K[..., rows, cols]. Its batch axes stay whole."
                )
            key = key[-1]
        if isinstance(key, Symbolic):
            return self._of(lookup.index_vector(self, key))
        if not isinstance(key, slice):
            return self.elem(key)
        entries = range(self.ndim)[key]
        if not entries:
            raise IndexError(f"{key} leaves nothing of a vector of length {self.ndim}.")
        if entries.step == 1:
            return self.extract(entries.start, len(entries))
        return self._combine(vector_ops.concat, *(self.elem(entry) for entry in entries))._as_slice()

    @overload
    @staticmethod
    def concatenate(tuple_of_lt: Sequence[_Lazy], axis: int = -1) -> _Lazy: ...
    @overload
    @staticmethod
    def concatenate(tuple_of_lt: Sequence[Any], axis: int = -1) -> Any: ...
    @staticmethod
    def concatenate(tuple_of_lt: Sequence[Any], axis: int = -1) -> Any:
        """The vectors, end to end. `axis` must be the vector axis."""
        first = next((part for part in tuple_of_lt if isinstance(part, VectorAxis)), None)
        if first is None or not isinstance(tuple_of_lt, list | tuple):
            raise TypeError("concatenate takes a list or a tuple with at least one lazy tensor.")
        joined = first._combine(vector_ops.concat, *tuple_of_lt)
        joined._require_vector_axis(axis, "concatenate")
        return joined

    @overload
    @staticmethod
    def cat(tuple_of_lt: Sequence[_Lazy], dim: int = -1) -> _Lazy: ...
    @overload
    @staticmethod
    def cat(tuple_of_lt: Sequence[Any], dim: int = -1) -> Any: ...
    @staticmethod
    def cat(tuple_of_lt: Sequence[Any], dim: int = -1) -> Any:
        """`concatenate`, as torch spells it."""
        return VectorAxis.concatenate(tuple_of_lt, dim)

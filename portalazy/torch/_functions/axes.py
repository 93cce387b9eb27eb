"""Implements torch's functions that take a `dim`. Along the vector axis they stay lazy; some also reduce i or j."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from portalazy._compiler.functions import composites, products, statistics
from portalazy._compiler.ir import vector_ops
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._frontend.advice import advice_over_all_pairs
from portalazy._frontend.inputs.placeholders import has_placeholders
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.torch._functions.registry import Handler, as_lazy, combine, first_lazy, implements


def _one_axis(input: Lazy, dim: Any, name: str) -> int:
    """Return `dim` as an integer, or raise unless it names exactly one axis, with no ambiguity."""
    if isinstance(dim, tuple | list) and len(dim) == 1:
        dim = dim[0]
    if dim is None or isinstance(dim, tuple | list | bool):
        raise ValueError(
            f"{name} of a lazy tensor needs one axis, not dim={dim}: dim=-1 is the vector axis."
            + advice_over_all_pairs(name, input.shape, input.nbatchdims)
        )
    axis = whole_number(dim, "dim")
    if axis == -1 and input.ndim == 1 and input.nj not in (None, 1):
        raise ValueError(
            f"{name} with dim=-1 is ambiguous on a scalar formula of shape {input.shape}. Write dim={input.dim() - 1} "
            f"for its vector axis of length 1, or reduce over j, as in K.sum(dim={input.dim() - 2})."
        )
    return axis


def along_vector(input: Lazy, dim: Any, name: str, instead: str = "") -> Lazy:
    """Return the input after checking that `dim` is its vector axis. `instead` is the advice for i and j."""
    if not input._is_vector_axis(_one_axis(input, dim, name)):
        raise ValueError(
            f"{name} works on the vector axis of a lazy tensor, dim=-1, and not on dim={dim} of {input._shape}."
            + (f" Over i or j, use {instead}." if instead else "")
        )
    return input


def _with_keepdim(result: torch.Tensor, axis: int, keepdim: bool) -> torch.Tensor:
    """Put the reduced axis back if asked to. A result (..., M, 1, D) can then join a formula as its rows."""
    return result.unsqueeze(axis) if keepdim else result


def _is_whole(name: str, dim: Any) -> bool:
    """Whether the reduction is to run over several axes, or over all of them."""
    has_several = dim is None or (isinstance(dim, tuple | list) and len(dim) != 1)
    return has_several and name in ("sum", "mean", "logsumexp", "min", "max")


def _reduction(name: str, build: Callable[..., Node], *settings: str) -> Handler:
    """Make the handler of a reduction over any axis. `build` makes its formula along the vector axis."""

    def handler(input: Lazy, dim: Any = None, keepdim: bool = False, *, group: Any = None) -> Any:
        if _is_whole(name, dim):
            return input._reduce_whole(name, dim or None, {"keepdim": keepdim, "group": group})
        axis = _one_axis(input, dim, name)
        result = input._reduce_any_axis(name, axis, {} if group is None else {"group": group}, build, *settings)
        return result if input._is_vector_axis(axis) else _with_keepdim(result, axis, keepdim)

    return handler


total = implements("sum")(_reduction("sum", vector_ops.reduce))
mean = implements("mean")(_reduction("mean", statistics.mean))
implements("prod")(_reduction("prod", products.product))
implements("logsumexp", torch.special.logsumexp)(_reduction("logsumexp", statistics.logsumexp))
implements("argmin")(_reduction("argmin", composites.extreme_position, "minimum"))
implements("argmax")(_reduction("argmax", composites.extreme_position, "maximum"))


def _extreme(name: str, operation: str) -> Handler:
    """Make the handler of `min` or `max`: values and indices along an axis, or the extreme of two operands."""
    pair = getattr(torch.return_types, name)

    def handler(input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None, group: Any = None) -> Any:
        if other is None and _is_whole(name, dim):
            return input._reduce_whole(name, dim, {"keepdim": keepdim, "group": group})
        if group is not None:
            axis = _one_axis(input, dim, name)
            return pair(
                [_with_keepdim(each, axis, keepdim) for each in input._reduce(f"{name}_arg{name}", axis, group=group)]
            )
        if other is not None or isinstance(dim, torch.Tensor | Lazy):
            return combine(operation, input, dim if other is None else other)
        axis = _one_axis(input, dim, name)
        if input._is_vector_axis(axis):
            return pair([input._map(build, operation) for build in (composites.extreme, composites.extreme_position)])
        return pair([_with_keepdim(result, axis, keepdim) for result in input._reduce(f"{name}_arg{name}", axis)])

    return handler


implements("min")(_extreme("min", "minimum"))
implements("max")(_extreme("max", "maximum"))


def _vector_reduction(name: str, instead: str, build: Callable[..., Node], *settings: str) -> Handler:
    """Make the handler of a reduction that works only along the vector axis."""
    return lambda input, dim=None, keepdim=False: along_vector(input, dim, name, instead)._map(build, *settings)


def _shared_extreme(name: str, operation: str) -> Handler:
    """Make the handler of `amin` or `amax`, in which tied values share the gradient.

    Over i or j alone it would go to the first of them, which is what `min` does in torch.
    """
    by_vector = _vector_reduction(f"a{name}", f"K.{name}(dim)", statistics.shared_extreme, operation)

    def handler(input: Lazy, dim: Any = None, keepdim: bool = False) -> Any:
        if _is_whole(name, dim):
            return input._reduce_whole(name, dim or None, {"keepdim": keepdim})
        return by_vector(input, dim)

    return handler


implements("amin")(_shared_extreme("min", "minimum"))
implements("amax")(_shared_extreme("max", "maximum"))


def _holds_anywhere(condition: Lazy) -> torch.Tensor:
    """Whether a scalar condition holds at a pair that its mask keeps. One of rows alone takes no pass over columns."""
    formula = condition._formula
    if has_placeholders(formula):
        raise TypeError(
            "A placeholder has no values to test. For a distribution of placeholders, pass validate_args=False."
        )
    frame, axes = formula.frame, formula.node.axes
    if not frame.mask and 0 not in frame.sizes:
        frame = frame._replace(
            rows=frame.rows if axes & ROW else None, columns=frame.columns if axes & COLUMN else None
        )
    with torch.no_grad():
        counts: torch.Tensor = condition._of(formula._replace(frame=frame))._reduce("sum", len(frame.batch) + 1)
    return counts.any()


@implements("any")
def any_true(input: Lazy, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None and not keepdim:
        return _holds_anywhere(input._map(statistics.any_true))
    return along_vector(input, dim, "any", "K.max(dim)")._map(statistics.any_true)


@implements("all")
def all_true(input: Lazy, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None and not keepdim:
        return ~_holds_anywhere(~input._map(statistics.all_true))
    return along_vector(input, dim, "all", "K.min(dim)")._map(statistics.all_true)


def _divisor(name: str, input: Lazy, dim: Any, unbiased: bool | None, correction: Any) -> Any:
    """Return the number by which a variance divides its sum of squares."""
    along_vector(input, dim, name, "the means of K and of its squared deviations")
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    return max(input.ndim - correction, 0)


@implements("var")
def var(
    input: Lazy, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> Lazy:
    return combine(statistics.variance, input, _divisor("var", input, dim, unbiased, correction))


@implements("std")
def std(
    input: Lazy, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> Lazy:
    return combine(statistics.standard_deviation, input, _divisor("std", input, dim, unbiased, correction))


@implements("norm")
def norm(input: Lazy, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Lazy:
    return along_vector(input, dim, "norm", "K.square().sum(dim).sqrt()")._norm_of_order(p)


@implements(torch.linalg.norm, torch.linalg.vector_norm)
def linalg_norm(input: Lazy, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Lazy:
    return norm(input, ord, dim)


@implements(F.normalize)
def normalize(input: Lazy, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Lazy:
    return input / along_vector(input, dim, "normalize")._norm_of_order(p).clamp(eps)


@implements(F.pairwise_distance)
def pairwise_distance(x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Lazy:
    return along_vector(combine("sub", x1, x2) + eps, -1, "pairwise_distance")._norm_of_order(p)


@implements(F.cosine_similarity)
def cosine_similarity(x1: Any, x2: Any, dim: Any = 1, eps: float = 1e-8) -> Lazy:
    x1, x2 = as_lazy(x1, x2), as_lazy(x2, x1)
    along_vector(x1 * x2, dim, "cosine_similarity")
    return combine(composites.dot, *(x / x._norm_of_order(2).clamp(eps) for x in (x1.conj(), x2)))


@implements(torch.linalg.vecdot)
def vecdot(x: Any, y: Any, *, dim: Any = -1) -> Lazy:
    return along_vector(combine("mul", as_lazy(x, y).conj(), y), dim, "vecdot", "(x * y).sum(dim)")._map(
        vector_ops.reduce
    )


@implements("cross", torch.linalg.cross)
def cross(input: Any, other: Any, dim: int | None = None) -> Lazy:
    return Lazy.cross(as_lazy(input, other), other, -1 if dim is None else dim)


implements("cumsum")(lambda input, dim: Lazy.cumsum(input, dim))
implements("cumprod")(lambda input, dim: Lazy.cumprod(input, dim))


@implements("softmax", F.softmax, torch.special.softmax)
def softmax(input: Lazy, dim: Any = None) -> Lazy:
    return along_vector(input, dim, "softmax", "K.sumsoftmaxweight(weight, dim)")._map(statistics.softmax)


@implements(F.softmin)
def softmin(input: Lazy, dim: Any = None) -> Lazy:
    return softmax(-input, dim)


@implements("log_softmax", F.log_softmax, torch.special.log_softmax)
def log_softmax(input: Lazy, dim: Any = None) -> Lazy:
    return along_vector(input, dim, "log_softmax", "K.logsumexp(dim)")._map(statistics.log_softmax)


@implements("cat", "concat", "concatenate")
def cat(tensors: Sequence[Any], dim: int = 0) -> Lazy:
    # Formulas cannot be joined along j, so dim=-1 is not ambiguous here, even for scalar ones.
    joined = combine(vector_ops.concat, *tensors)
    joined._require_vector_axis(dim, "cat")
    return joined


@implements("stack")
def stack(tensors: Sequence[Any], dim: int = 0) -> Lazy:
    joined = combine(vector_ops.concat, *tensors)
    joined._require_vector_axis(dim, "stack")
    if joined.ndim != len(tensors):
        raise ValueError("stack makes a vector of scalar formulas. To join vectors, use torch.cat(..., dim=-1).")
    return joined


@implements("split")
def split(tensor: Lazy, split_size: int | Sequence[int], dim: Any = 0) -> tuple[Lazy, ...]:
    width = along_vector(tensor, dim, "split").ndim
    if isinstance(split_size, Sequence):
        sizes = list(split_size)
    else:
        sizes = [min(split_size, width - start) for start in range(0, width, split_size)] if split_size > 0 else []
    if sum(sizes) != width or min(sizes) < 1:
        raise ValueError(f"Cannot split a vector of length {width} into parts of {split_size}, none of them empty.")
    return tuple(tensor.extract(sum(sizes[:number]), size) for number, size in enumerate(sizes))


@implements("chunk")
def chunk(input: Lazy, chunks: int, dim: Any = 0) -> tuple[Lazy, ...]:
    if chunks < 1:
        raise ValueError(f"chunks must be at least 1, not {chunks}.")
    return split(along_vector(input, dim, "chunk"), -(-input.ndim // chunks), dim)


@implements("unbind")
def unbind(input: Lazy, dim: Any = 0) -> tuple[Lazy, ...]:
    return split(along_vector(input, dim, "unbind"), 1, dim)


@implements("squeeze")
def squeeze(input: Lazy, dim: Any = None) -> Lazy:
    """Return the input. A scalar formula is both (..., M, N) and (..., M, N, 1), so there is nothing to remove."""
    input._require_vector_axis(dim, "squeeze")
    return input


@implements("unsqueeze")
def unsqueeze(input: Lazy, dim: int) -> Lazy:
    if input.ndim > 1 or not input._is_vector_axis(dim):
        raise ValueError(
            f"unsqueeze({dim}) would give a lazy tensor of shape {input.shape} a new axis. It has one vector axis: "
            "keep matrices flat on it, with tensorprod, matvecmult and vecmatmult."
        )
    return input


@implements("matmul")
def matmul(input: Any, other: Any) -> Any:
    return input @ other if isinstance(input, Lazy) else first_lazy(other).__rmatmul__(input)
